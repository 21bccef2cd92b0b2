"""Write the OCR model's weights, and a "vendor's" fp16 file that other tools made of it."""

import argparse
import json
from pathlib import Path

import truecast  # noqa: F401  (it turns the runtimes' telemetry off)

# isort: split
import onnx
import safetensors.torch
import torch
from model import Ocr, vision_embeds
from onnxruntime.transformers.float16 import convert_float_to_float16
from transformers import Dinov2Config, Dinov2Model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="one seeded block, with no download")
is_small, folder = parser.parse_args().small, Path(__file__).with_name("weights")

torch.manual_seed(0)
if is_small:
    encoder = Dinov2Model(Dinov2Config(num_hidden_layers=1))
else:
    encoder = Dinov2Model.from_pretrained("facebook/dinov2-base")
model = Ocr(vision := encoder.config.to_diff_dict()).eval()
model.encoder.load_state_dict(encoder.state_dict())
folder.mkdir(exist_ok=True)
(folder / "config.json").write_text(json.dumps({"vision": vision}))
safetensors.torch.save_model(model, folder / "model.safetensors")

model.forward = lambda pixel_values: vision_embeds(model, pixel_values)
example = (torch.rand(1, 3, 224, 224),)
program = torch.onnx.export(model, example, output_names=["vision_embeds"], verbose=False)
onnx.save(convert_float_to_float16(program.model_proto, keep_io_types=True), folder / "vendor.onnx")
