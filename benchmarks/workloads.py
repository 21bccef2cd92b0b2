"""Pretrained models with real inputs, for `peers.py`."""

import csv
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

Sample = tuple[Tensor, ...]


@dataclass
class Workload:
    model: nn.Module
    kind: str
    samples: Callable[[str], list[Sample]]
    """Those of "calib", which every tool may use, or of "val", which none sees."""
    dynamic: dict[str, dict[int, str]] = field(default_factory=dict)


class Only(nn.Module):
    """One output of a model of images."""

    def __init__(self, model, key):
        super().__init__()
        self.model, self.key = model, key

    def forward(self, x):
        return self.model(x)[self.key]


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


def _photos(data, transform, part):
    paths = sorted(path for path in (data / "images" / part).rglob("*") if path.is_file())
    random.Random(0).shuffle(paths)
    return [(transform(Image.open(path).convert("RGB"))[None],) for path in paths]


def _timm(name, data):
    import timm

    model = timm.create_model(name, pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return Workload(model.eval(), "logits", partial(_photos, data, transform))


def _dinov2(name, data):
    import timm
    import transformers

    model = Only(transformers.AutoModel.from_pretrained(name), "last_hidden_state")
    transform = timm.data.create_transform(224, interpolation="bicubic")
    return Workload(model.eval(), "embedding", partial(_photos, data, transform))


def _sentiment(name, data):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)

    def samples(part):
        with (data / "sst2.tsv").open() as file:
            rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
        tokens = (tokenizer(row["text"], return_tensors="pt") for row in rows[part == "val" :: 2])
        return [(each["input_ids"], each["attention_mask"]) for each in tokens]

    free = {"input_ids": {1: "length"}, "attention_mask": {1: "length"}}
    return Workload(Logits(model).eval(), "logits", samples, free)


def _iat(data):
    from torchvision import transforms

    sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "iat"))
    from model import IAT

    model = IAT()
    weights = data / "iat" / "best_Epoch_lol_v1.pth"
    model.load_state_dict(torch.load(weights, map_location="cpu"))
    steps = [transforms.Resize((338, 506)), transforms.ToTensor(), lambda x: 0.3 * x**2]  # darker
    samples = partial(_photos, data, transforms.Compose(steps))
    return Workload(Only(model, 2).eval(), "image", samples, {"x": {2: "height", 3: "width"}})


WORKLOADS = {
    "resnet50": partial(_timm, "resnet50.a1_in1k"),
    "mobilenetv3": partial(_timm, "mobilenetv3_large_100.ra_in1k"),
    "efficientnet": partial(_timm, "efficientnet_b0.ra_in1k"),
    "convnext": partial(_timm, "convnext_tiny.in12k_ft_in1k"),
    "vit": partial(_timm, "vit_small_patch16_224.augreg_in21k_ft_in1k"),
    "dinov2": partial(_dinov2, "facebook/dinov2-small"),
    "distilbert": partial(_sentiment, "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    "iat": _iat,
}


def load_workload(name, data):
    """One of the table, or else any timm model."""
    return WORKLOADS.get(name, partial(_timm, name))(data)
