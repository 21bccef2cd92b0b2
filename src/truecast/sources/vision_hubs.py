"""`timm:NAME` and `torchvision:NAME`."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch

from truecast.data.reader import Reader
from truecast.errors import UsageError
from truecast.extras import is_installed, require
from truecast.parameters import signature_of
from truecast.settings import Kind, Loading
from truecast.sources.arguments import arguments_for, get_resolved_args
from truecast.sources.making import make
from truecast.sources.source import Source
from truecast.spec import Preprocessing

_IMAGENET_CLASSES = 1000
_DETECTION_SIZE = (480, 640)


def imagenet_classes(subset: str | None = "imagenet-1k") -> list[str]:
    """Each as its synset and its names."""
    if not (subset and is_installed("timm")):
        return []
    info = import_module("timm.data").ImageNetInfo(subset)
    names = info.label_names()
    return [f"{name} {info.label_name_to_description(name, detailed=True)}" for name in names]


def _of_images(source: Source, how: Preprocessing, kind: Kind, classes: Sequence[str]) -> Source:
    assert how.size is not None
    example = torch.randn(1, how.channels, *how.size, generator=torch.Generator().manual_seed(0))
    dynamic = {next(iter(signature_of(source.model.forward).parameters)): {0: "batch"}}
    reader = Reader(how, classes=classes)
    return replace(source, example=(example,), dynamic=dynamic, reader=reader, kind=kind)


def load_timm(name: str, settings: Loading) -> Source:
    require("timm", "a timm: source")
    timm: Any = import_module("timm")  # slow to import, and optional
    name = name.removeprefix("timm/")
    arguments, notes = arguments_for(timm.create_model, settings)
    is_pretrained = not (settings.checkpoint or settings.random_weights)
    model = make(f"timm:{name}", lambda: timm.create_model(name, is_pretrained, **arguments))
    config = timm.data.resolve_model_data_config(model)
    count = getattr(model, "num_classes", 0)
    if is_pretrained and count not in (0, model.pretrained_cfg.get("num_classes", count)):
        raise UsageError(
            f"{name} has no trained head of {count} classes; pass --checkpoint FILE, or "
            "--random-weights if that is meant"
        )
    channels, *size = config["input_size"]
    channels, size = arguments.get("in_chans", channels), arguments.get("img_size", size)
    how = Preprocessing(
        size=(size, size) if isinstance(size, int) else size,
        channels=channels,
        crop_fraction=config["crop_pct"],
        crop_mode=config["crop_mode"],
        interpolation=config["interpolation"],
        mean=config["mean"][:channels],
        std=config["std"][:channels],
    )
    kind: Kind = "tensor" if arguments.get("features_only") else "logits" if count else "embedding"
    classes = imagenet_classes(timm.data.infer_imagenet_subset(model))
    resolved = get_resolved_args(arguments, settings)
    source = Source(name, model.eval(), notes=notes, resolved_settings=resolved)
    return _of_images(source, how, kind, classes)


def _torchvision_preprocessing(transform: Any) -> Preprocessing:
    if not hasattr(transform, "mean"):  # detectors resize and normalise by themselves
        return Preprocessing(size=_DETECTION_SIZE)
    side = transform.resize_size[0]
    crop = getattr(transform, "crop_size", [side])[0]
    return Preprocessing(
        size=(crop, crop),
        crop_fraction=crop / side,
        interpolation=transform.interpolation.value,
        mean=transform.mean,
        std=transform.std,
    )


def load_torchvision(text: str, settings: Loading) -> Source:
    """`NAME`, or `NAME.WEIGHTS` as in `resnet50.IMAGENET1K_V1`."""
    require("torchvision", "a torchvision: source")
    models: Any = import_module("torchvision.models")
    name, _, version = text.partition(".")
    try:
        builder = models.get_model_builder(name)
        weights = models.get_model_weights(name)[version.upper() or "DEFAULT"]
    except ValueError, KeyError:
        raise UsageError(f"torchvision has no model or weights named {text!r}") from None
    arguments, notes = arguments_for(builder, settings)
    is_pretrained = not (settings.checkpoint or settings.random_weights)
    arguments = {"weights": weights if is_pretrained else None} | arguments
    if "weights_backbone" in signature_of(builder).parameters and not is_pretrained:
        arguments.setdefault("weights_backbone", None)
    model = make(f"torchvision:{text}", lambda: builder(**arguments))
    resolved = get_resolved_args(arguments, settings)
    source = Source(name, model.eval(), notes=notes, resolved_settings=resolved)
    family = builder.__module__.split(".")[2]
    if family in ("video", "optical_flow"):
        return source
    classes = weights.meta.get("categories", ())
    classes = classes if arguments.get("num_classes", len(classes)) == len(classes) else ()
    classes = (len(classes) == _IMAGENET_CLASSES and imagenet_classes()) or classes
    how = _torchvision_preprocessing(weights.transforms())
    if family != "detection":
        return _of_images(source, how, "logits", classes)
    example = torch.rand(1, 3, *_DETECTION_SIZE, generator=torch.Generator().manual_seed(0))
    return replace(source, example=(example,), reader=Reader(how, classes=classes))
