"""Image preprocessing that contradicts the example."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from transformers import ViTImageProcessor

import truecast
from truecast.data.processors import Processor
from truecast.data.reader import Reader
from truecast.errors import UsageError
from truecast.search.subject import Given, Subject
from truecast.settings import ModelSettings
from truecast.sources.source import Source
from truecast.spec import Preprocessing

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
GENERATOR = torch.Generator().manual_seed(0)
COARSE = np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8)
BYTES = torch.tensor(np.array(Image.fromarray(COARSE).resize((16, 16)))).permute(2, 0, 1)[None]


def normalize(image):
    mean, std = (torch.tensor(values)[:, None, None] for values in IMAGENET.values())
    return (image - mean) / std


RESAMPLED = nn.functional.interpolate(BYTES / 255, size=19, mode="bilinear")
EXAMPLES = {
    "unit": BYTES / 255,
    "bytes": BYTES.float(),
    "symmetric": BYTES / 127.5 - 1,
    "normalized": normalize(BYTES / 255),
    "resampled": RESAMPLED,
    "resampled normalized": normalize(RESAMPLED),
    "bright symmetric": (BYTES // 2 + 128) / 127.5 - 1,
    "8-bit noise": torch.randint(256, (1, 3, 8, 8), generator=GENERATOR) / 255,
    "randn": torch.randn(1, 3, 16, 16, generator=GENERATOR),
    "half randn": torch.randn(1, 3, 64, 64, generator=GENERATOR).half().float(),
    "rand": torch.rand(1, 3, 16, 16, generator=GENERATOR),
    "zeros": torch.zeros(1, 3, 16, 16),
    "normalized channels last": normalize(BYTES / 255).permute(0, 2, 3, 1),
}


def read_first_sample(model=None, example=None, data="sample", **flags):
    """Return the data, having read an image from it."""
    given, settings = Given.sorted(
        ModelSettings, model or nn.Tanh(), None, {"example": example, "data": data} | flags
    )
    with Subject.opened(given, settings, print) as subject:
        dataset = subject.data()
        next(iter(dataset.samples)).read()
        return dataset


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *((name, {}) for name in ("bytes", "symmetric", "normalized", "randn")),
        ("normalized", {"resize": 16}),
        ("normalized", {"bgr": True}),
        ("normalized", {"scale": 1}),
        ("normalized", {"scale": 255}),
        ("normalized", {"mean": IMAGENET["mean"]}),
        ("normalized", {"std": IMAGENET["std"]}),
        ("normalized", {"mean": 0.5, "std": 0.5}),
        ("normalized", {"embed_preprocessing": True}),
        ("normalized channels last", {}),
        ("resampled normalized", {"scale": 255}),
        ("symmetric", IMAGENET),
        ("bytes", IMAGENET),
        ("unit", {"scale": 255}),
        ("unit", IMAGENET),
        ("resampled", {"scale": 255}),
        ("resampled", {"mean": 0.5, "std": 0.5}),
        ("8-bit noise", {"scale": 255}),
    ],
)
def test_a_conflict_is_refused(name, flags):
    with pytest.raises(UsageError, match=r"images would be read in .* in the example 'input'"):
        read_first_sample(example=EXAMPLES[name], **flags)


@pytest.mark.parametrize(
    ("name", "flags", "is_assumed"),
    [
        *((name, {}, True) for name in ("unit", "resampled", "rand", "zeros")),
        ("unit", {"resize": 16}, True),
        ("unit", {"bgr": True}, True),
        ("unit", {"embed_preprocessing": True}, True),
        ("unit", {"scale": 1}, False),
        ("resampled", {"scale": 1}, False),
        ("bytes", {"scale": 255}, False),
        ("symmetric", {"mean": 0.5, "std": 0.5}, False),
        ("bright symmetric", {"mean": 0.5, "std": 0.5}, False),
        ("normalized", IMAGENET, False),
        ("normalized", IMAGENET | {"embed_preprocessing": True}, False),
        ("normalized channels last", IMAGENET, False),
        ("resampled normalized", IMAGENET, False),
        *(
            (name, flags, False)
            for name in ("randn", "half randn", "rand", "zeros")
            for flags in (IMAGENET, {"scale": 1}, {"scale": 255})
        ),
    ],
)
def test_a_matching_example_or_a_placeholder_is_accepted(name, flags, is_assumed):
    assert read_first_sample(example=EXAMPLES[name], **flags).guesses_pixels == is_assumed


@pytest.mark.parametrize("shape", ["1x1x1x2", "1x3x2x2", "2x3x100x100"])
def test_a_generated_example_conflicts_with_nothing(shape):
    flags = {"scale": 255, "mean": 120, "std": 58}
    assert not read_first_sample(inputs=f"input:{shape}", **flags).guesses_pixels


def test_tensor_data_needs_no_preprocessing_unless_it_is_embedded():
    samples = [(EXAMPLES["normalized"],)]
    assert not read_first_sample(example=samples[0], data=samples).guesses_pixels
    with pytest.raises(UsageError, match="in sample 0 'input'"):
        read_first_sample(inputs="input:1x3x16x16", data=samples, embed_preprocessing=True)


def test_the_example_of_a_saved_program_counts(tmp_path):
    program = torch.export.export(nn.Tanh(), (EXAMPLES["normalized"],))
    torch.export.save(program, path := tmp_path / "model.pt2")
    with pytest.raises(UsageError, match=r"read in 0\.\.1"):
        read_first_sample(path)
    assert not read_first_sample(path, **IMAGENET).guesses_pixels


def test_flags_override_a_hub_but_a_users_example_must_match_it():
    def read_image(example, user_example, **flags):
        source = Source("hub", nn.Tanh(), example, reader=Reader(Preprocessing(**IMAGENET)))
        settings = ModelSettings.checked(data="sample", **flags)
        return Subject(source, Given("hub", user_example), settings).data().samples[0].read()[0]

    assert read_image(EXAMPLES["normalized"], None, mean=0, std=1).min() >= 0
    with pytest.raises(UsageError, match=r"read in -2\.12\.\.2\.64"):
        read_image(EXAMPLES["bytes"], EXAMPLES["bytes"])


def test_a_processors_range_is_compared_and_not_lost_to_a_flag():
    processor = Processor.of(ViTImageProcessor(size={"height": 16, "width": 16}))

    def read_image(name, user_example, **flags):
        source = Source("hub", nn.Tanh(), EXAMPLES[name], reader=Reader(processor=processor))
        settings = ModelSettings.checked(data="sample", **flags)
        return Subject(source, Given("hub", user_example), settings).data().samples[0].read()[0]

    assert read_image("symmetric", EXAMPLES["symmetric"]).min() < 0
    with pytest.raises(UsageError, match=r"read in -1\.\.1"):
        read_image("bytes", EXAMPLES["bytes"])
    with pytest.raises(UsageError, match=r"read in 0\.\.1"):
        read_image("symmetric", None, resize=16)


@pytest.mark.parametrize(
    ("command", "flags"),
    [(truecast.verify, {}), (truecast.eval, {}), (truecast.bench, {"resize": 16})],
)
def test_commands_with_a_reference_refuse_a_conflict(tmp_path, command, flags):
    example = EXAMPLES["normalized"]
    torch.onnx.export(nn.Tanh().eval(), (example,), path := tmp_path / "model.onnx", verbose=False)
    with pytest.raises(UsageError, match=r"read in 0\.\.1"):
        command(path, against=nn.Tanh(), example=(example,), data="sample", **flags)
