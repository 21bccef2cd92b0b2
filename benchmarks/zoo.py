"""Real architectures with seeded weights, for `architectures.py`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

BATCH = {0: "batch"}
IMAGE = {0: "batch", 2: "height", 3: "width"}
SEQUENCE = {0: "batch", 1: "length"}


@dataclass(frozen=True)
class Architecture:
    build: Callable[[], nn.Module]
    inputs: Callable[..., dict[str, Tensor]]
    dynamic: dict[str, dict[int, str]]
    example: tuple[int, ...]
    probes: tuple[tuple[int, ...], ...]
    """Sizes that neither exporter is told."""


def seeded(architecture: Architecture) -> nn.Module:
    """No weight is left at zero, and batch norms have statistics that keep the signal alive."""
    torch.manual_seed(0)
    model = architecture.build().eval()
    norms = [each for each in model.modules() if isinstance(each, nn.BatchNorm2d)]
    with torch.no_grad():
        for weight in model.parameters():
            if weight.abs().max() < 1e-4:
                weight.normal_(0, 0.1 if weight.ndim < 2 else 0.02)
        for norm in norms:
            norm.train().momentum = 1.0
        if norms:
            model(**architecture.inputs(4, *architecture.example[1:]))
    return model.eval()


def _images(name: str) -> Callable[..., dict[str, Tensor]]:
    return lambda batch, height, width: {name: torch.rand(batch, 3, height, width)}


def _vision(build: Callable[[], nn.Module], name: str, size: int, step: int) -> Architecture:
    """Sizes are free in multiples of `step`, or fixed if it is 0."""
    grown = 33 if step == 1 else step
    probes = ((3, size, size), (1, size + grown, size + 2 * grown), (2, size + 2 * grown, size))
    return Architecture(
        build, _images(name), {name: IMAGE if step else BATCH}, (1, size, size), probes
    )


def _timm(name: str, size: int = 96, step: int = 1, **options: object) -> Architecture:
    def build() -> nn.Module:
        import timm

        return timm.create_model(name, **options)

    return _vision(build, "x", size, step)


def _torchvision(name: str, size: int = 96, step: int = 1, **options: object) -> Architecture:
    def build() -> nn.Module:
        import torchvision

        return torchvision.models.get_model(name, weights=None, **options)

    return _vision(build, "input" if name.startswith("lraspp") else "x", size, step)


class _Detections(nn.Module):
    """A file has a fixed number of outputs, so those of the images are concatenated."""

    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        found = self.detector(x)
        return {key: torch.cat([each[key] for each in found]) for key in found[0]}


def _detector(name: str, **options: object) -> Architecture:
    inner = _torchvision(name, weights_backbone=None, num_classes=4, **options).build
    return _vision(lambda: _Detections(inner()), "x", 128, 1)


def _transformers(kind: str, head: str, **options: object) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        import transformers

        config = transformers.AutoConfig.for_model(kind, use_cache=False, **options)
        return getattr(transformers, f"AutoModel{head}").from_config(config)

    return build


def _tokens(batch: int, length: int) -> dict[str, Tensor]:
    lengths = length - 2 * torch.arange(batch)[:, None]
    mask = (torch.arange(length) < lengths).long()
    return {"input_ids": torch.randint(5, 900, (batch, length)), "attention_mask": mask}


_SMALL = {"num_hidden_layers": 2, "hidden_size": 96, "num_attention_heads": 4}


def _text(kind: str, head: str = "", **options: object) -> Architecture:
    build = _transformers(kind, head, **(_SMALL | options))
    dynamic = {"input_ids": SEQUENCE, "attention_mask": SEQUENCE}
    return Architecture(build, _tokens, dynamic, (1, 12), ((3, 12), (1, 37), (2, 5)))


def _hf_vision(kind: str, size: int, step: int, head: str = "", **options: object) -> Architecture:
    return _vision(_transformers(kind, head, **options), "pixel_values", size, step)


def _audio(kind: str) -> Architecture:
    return Architecture(
        _transformers(kind, "ForCTC", conv_dim=[32] * 7, **_SMALL),
        lambda batch, length: {"input_values": torch.randn(batch, length)},
        {"input_values": SEQUENCE},
        (1, 4000),
        ((3, 4000), (1, 7777), (2, 2500)),
    )


_RCNN = {"min_size": 128, "max_size": 256, "box_score_thresh": 0.0, "box_detections_per_img": 10}
_ONE_STAGE = {"score_thresh": 0.0, "detections_per_img": 10}

ZOO = {
    "timm/resnet18": _timm("resnet18"),
    "timm/mobilenetv3_small_100": _timm("mobilenetv3_small_100"),
    "timm/tf_efficientnet_lite0": _timm("tf_efficientnet_lite0"),
    "timm/convnext_atto": _timm("convnext_atto"),
    "timm/convnextv2_atto": _timm("convnextv2_atto"),
    "timm/regnety_002": _timm("regnety_002"),
    "timm/ghostnet_050": _timm("ghostnet_050"),
    "timm/repvgg_a0": _timm("repvgg_a0"),
    "timm/resnest14d": _timm("resnest14d"),
    "timm/ecaresnet26t": _timm("ecaresnet26t"),
    "timm/poolformer_s12": _timm("poolformer_s12"),
    "timm/vit_tiny_patch16_224": _timm(
        "vit_tiny_patch16_224", 224, 16, dynamic_img_size=True, depth=4
    ),
    "timm/deit_tiny_distilled": _timm("deit_tiny_distilled_patch16_224", 224, 0, depth=4),
    "timm/eva02_tiny_patch14_224": _timm("eva02_tiny_patch14_224", 224, 0, depth=4),
    "timm/swin_tiny": _timm("swin_tiny_patch4_window7_224", 224, 0, depths=(2, 2, 2, 2)),
    "timm/levit_128s": _timm("levit_128s", 224, 0),
    "timm/mixer_s32_224": _timm("mixer_s32_224", 224, 0),
    "timm/pvt_v2_b0": _timm("pvt_v2_b0"),
    "timm/edgenext_xx_small": _timm("edgenext_xx_small"),
    "torchvision/alexnet": _torchvision("alexnet"),
    "torchvision/squeezenet1_1": _torchvision("squeezenet1_1"),
    "torchvision/shufflenet_v2_x0_5": _torchvision("shufflenet_v2_x0_5"),
    "torchvision/googlenet": _torchvision("googlenet", init_weights=True),
    "torchvision/mnasnet0_5": _torchvision("mnasnet0_5"),
    "torchvision/lraspp": _torchvision("lraspp_mobilenet_v3_large", weights_backbone=None),
    "torchvision/deeplabv3": _torchvision("deeplabv3_mobilenet_v3_large", weights_backbone=None),
    "torchvision/fasterrcnn": _detector("fasterrcnn_mobilenet_v3_large_320_fpn", **_RCNN),
    "torchvision/ssdlite": _detector("ssdlite320_mobilenet_v3_large", **_ONE_STAGE),
    "torchvision/fcos": _detector("fcos_resnet50_fpn", min_size=128, max_size=256, **_ONE_STAGE),
    "hf/bert": _text("bert", "ForSequenceClassification"),
    "hf/distilbert": _text("distilbert", "ForQuestionAnswering"),
    "hf/roberta": _text("roberta", "ForTokenClassification"),
    "hf/albert": _text("albert", intermediate_size=192),
    "hf/deberta-v2": _text("deberta-v2", relative_attention=True, vocab_size=1000),
    "hf/mpnet": _text("mpnet"),
    "hf/gpt2": _text("gpt2"),
    "hf/llama": _text("llama", intermediate_size=192),
    "hf/t5-encoder": _text("t5", "ForTextEncoding"),
    "hf/dinov2": _hf_vision("dinov2", 112, 14, image_size=112, **_SMALL),
    "hf/clip-vision": _hf_vision("clip_vision_model", 224, 0, **_SMALL),
    "hf/segformer": _hf_vision("segformer", 96, 1, "ForSemanticSegmentation", depths=[1] * 4),
    "hf/yolos": _hf_vision("yolos", 128, 16, "ForObjectDetection", **_SMALL),
    "hf/wav2vec2": _audio("wav2vec2"),
}
