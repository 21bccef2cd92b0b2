"""An OCR model, of which only the way from pixels to the decoder's input is wanted."""

from torch import nn
from transformers import Dinov2Config, Dinov2Model


class Ocr(nn.Module):
    def __init__(self, vision, width=512, vocabulary=1000):
        super().__init__()
        self.encoder = Dinov2Model(Dinov2Config.from_dict(vision))
        self.projector = nn.Linear(self.encoder.config.hidden_size, width)
        self.words = nn.Embedding(vocabulary, width)
        self.decoder = nn.TransformerDecoderLayer(width, 8, batch_first=True)

    def forward(self, pixel_values, input_ids):
        states = self.decoder(self.words(input_ids), vision_embeds(self, pixel_values))
        return states @ self.words.weight.T


def vision_embeds(model, pixel_values):
    return model.projector(model.encoder(pixel_values).last_hidden_state[:, 1:])
