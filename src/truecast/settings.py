"""Every setting, once: flags, Python arguments and recipes are all made from these models.

`--help` imports this, so it needs nothing heavier than pydantic.
"""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    PositiveInt,
)

from truecast.fields import (
    NUMBERS,
    Choices,
    File,
    Flag,
    Group,
    Names,
    Positive,
    listed,
    literal,
    lower,
    setting,
    split,
)

EXACT = "fp32"
SAMPLE_PHOTOS = "sample"

Kind = Literal["logits", "probabilities", "multilabel", "embedding", "image", "tensor"]
Objective = Literal["latency", "throughput", "size"]


class Loading(Group):
    checkpoint: Annotated[File | None, Flag("FILE", ("--checkpoint", "-c"))] = setting(
        "The weights: a file, or a folder or index of shards."
    )
    checkpoint_prefix: Annotated[str | None, Flag("KEY")] = setting(
        "Which weights to take, where several fit."
    )
    ignore_unused_weights: bool = setting("Go on though the checkpoint has more layers.", False)
    random_weights: bool = setting("Go on without a checkpoint.", False)
    args: Annotated[dict[str, Any], Flag("KEY=VALUE", ("--arg",))] = setting(
        "An argument of the constructor.", {}
    )
    config: Annotated[str | None, Flag("FILE[:SECTION]")] = setting(
        "Arguments of the constructor, in YAML or JSON."
    )
    set: Annotated[dict[str, Any], Flag("PATH=VALUE")] = setting(
        "Change an attribute after loading.", {}
    )
    root: Annotated[
        tuple[File, ...],
        BeforeValidator(listed, json_schema_input_type=str | list[str]),
        Flag("DIR"),
    ] = setting("A directory to import from. Repeat it for several, in search order.", ())
    stub_module: Annotated[Names, Flag("NAME")] = setting(
        "A module that the code imports and does not use.", ()
    )
    trust_pickle: bool = setting("Load a whole pickled module, which runs code from it.", False)
    trust_remote_code: bool = setting("Run the code in a Hugging Face repository.", False)


class Plugin(Group):
    """A node for a TensorRT plugin. As text: `OpType`, or `OpType:key=value,key=value`."""

    op: Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]
    version: str = "1"
    namespace: str = ""
    domain: str = "trt.plugins"
    attributes: dict[str, Any] = {}


def _plugin(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    op, _, rest = given.partition(":")
    pairs = (each.partition("=") for each in re.split(r",(?=\s*\w+=)", rest) if each)
    attributes = {key.strip(): literal(value.strip()) for key, _, value in pairs}
    own = {key: attributes.pop(key) for key in ("version", "namespace") if key in attributes}
    return {"op": op, "attributes": attributes, **own}


class Interface(Group):
    plugins: Annotated[
        dict[str, Annotated[Plugin, BeforeValidator(_plugin, json_schema_input_type=str | Plugin)]],
        Flag("PATH=OP[:KEY=VALUE,...]", ("--plugin",)),
    ] = setting("A submodule, or module:function, that becomes one node.", {})
    plugin_implementations: Annotated[
        dict[str, str], Flag("OP=FILE.py:NAME", ("--plugin-implementation",))
    ] = setting("The PyTorch implementation of a plugin whose forward is a placeholder.", {})
    input_names: Annotated[Names, Flag("A,B")] = setting("New names for the inputs, in order.", ())
    keep_outputs: Annotated[Names, Flag("A,B")] = setting(
        "Only these outputs, by name or by position from 0.", ()
    )
    output_names: Annotated[Names, Flag("A,B")] = setting("New names for the outputs kept.", ())
    multiple_of: Annotated[dict[str, PositiveInt], Flag("AXIS=N")] = setting(
        "A rule on a named axis, as in height=32.", {}
    )


def _shapes(given: Any) -> Any:
    if isinstance(given, dict):
        return [f"{name}:{','.join(map(str, listed(shape)))}" for name, shape in given.items()]
    return listed(given)


class Shapes(Group):
    inputs: Annotated[
        tuple[str, ...],
        BeforeValidator(_shapes, json_schema_input_type=str | list[str] | dict[str, Any]),
        Flag("NAME:SHAPE", ("--input",)),
    ] = setting("x:1x3x224x224, or with free axes x:batch=1..16,3,224,224", ())


class Calling(Shapes):
    submodule: Annotated[str | None, Flag("PATH")] = setting("Only this part of the model.")
    wrap: Annotated[str | None, Flag("FILE.py:NAME")] = setting(
        "A function of the model and the inputs, to call in place of forward."
    )
    embed_preprocessing: bool = setting(
        "The file takes uint8 images, channels last, and normalises them itself.", False
    )
    example: Annotated[File | None, Flag("FILE")] = setting(
        "Real inputs: .pt, .npy, .npz or .safetensors."
    )


class Pixels(Group):
    resize: Annotated[
        Annotated[str, Field(pattern=r"^[1-9][0-9]*([xX×,][1-9][0-9]*)?$")] | None, Flag("N|HxW")
    ] = setting("An image's short side before the centre crop, or its height and width.")
    scale: Annotated[Annotated[float, Field(ge=1, le=65535)] | None, Flag("N")] = setting(
        "The value of white, before the mean: 1 or 255. [default: 1]"
    )
    mean: Annotated[
        tuple[Annotated[float, Field(allow_inf_nan=False)], ...], NUMBERS, Flag("R,G,B")
    ] = setting("Subtracted from each pixel.", ())
    std: Annotated[tuple[Positive, ...], NUMBERS, Flag("R,G,B")] = setting(
        "Each pixel is then divided by it.", ()
    )
    bgr: bool = setting("The model takes blue first.", False)


class Reading(Pixels):
    classes: Annotated[File | None, Flag("FILE")] = setting(
        "The classes' names in the model's order, one a line."
    )
    tokenizer: Annotated[str | None, Flag("NAME|DIR")] = setting(
        "A Hugging Face tokenizer, for a model that brings none."
    )


class Sampling(Group):
    data: Annotated[File | dict[str, File] | None, Flag("[INPUT=]PATH")] = setting(
        "Images, text, sound or tensors; or 'sample' for a demonstration."
    )
    text_column: Annotated[Names, Flag("A[,B]")] = setting(
        "In a table, by name or by number from 1. Two make a pair.", ()
    )
    label_column: Annotated[str | None, Flag("NAME")] = setting("In a table.")


class Running(Group):
    device: Annotated[
        str, Field(pattern=r"^(cpu|cuda(:[0-9]+)?|(gpu|npu)(\.[0-9]+)?)$"), BeforeValidator(lower)
    ] = setting("cpu or cuda; for OpenVINO, gpu or npu.", "cpu")
    plugin_library: Annotated[
        tuple[File, ...],
        BeforeValidator(listed, json_schema_input_type=str | list[str]),
        Flag("FILE"),
    ] = setting("TensorRT plugins to load.", ())
    threads: Annotated[PositiveInt | None, Flag("N")] = setting("For PyTorch and the runtimes.")
    seed: Annotated[int, Field(ge=0), Flag("N")] = setting("For probes and the data's split.", 0)


def _sizes(given: Any) -> Any:
    pairs = (part.partition("=") for part in split(given))
    return {name.strip(): size for name, _, size in pairs} if isinstance(given, str) else given


class Cluster(Group):
    ray: Annotated[str | None, Flag("ADDRESS")] = setting("Work on this Ray cluster.")
    ray_resource: Annotated[str | None, Flag("NAME")] = setting(
        "The custom resource of the nodes that are to run and time the files."
    )


class Judging(Group):
    verify_at: Annotated[
        tuple[
            Annotated[
                dict[str, PositiveInt],
                BeforeValidator(_sizes, json_schema_input_type=str | dict[str, int]),
            ],
            ...,
        ],
        BeforeValidator(listed),
        Flag("AXIS=N,..."),
    ] = setting("Sizes to check, beside the usual probes.", ())
    allow_unverified: bool = setting("Accept a file that cannot be verified, marked so.", False)
    judge_as: Annotated[
        Kind | dict[str, Kind] | None, BeforeValidator(lower), Flag("[OUTPUT=]KIND")
    ] = setting("logits, probabilities, multilabel, embedding, image or tensor.")
    budget: Annotated[dict[Kind, Positive], Flag("KIND=LIMIT")] = setting(
        "As in logits=0.01 or image=45.", {}
    )


FileName = Annotated[str, Field(pattern=r"^[^./\\][^/\\]*$")]


class SideFile(Group):
    """Flat metadata for whatever consumes the bundle."""

    name: Annotated[str, Field(pattern=r"^[^./\\][^/\\]*\.(ya?ml|json)$")]
    attributes: Names = setting("Of the model. A namespace or a dict gives all its keys.", ())
    sizes: dict[str, Names] = setting("For each key, the axes whose example sizes it lists.", {})
    values: dict[str, JsonValue] = setting("As they are.", {})


class Building(Group):
    file_name: Annotated[FileName | dict[str, FileName] | None, Flag("[ID=]NAME")] = setting(
        "What the files' names start with, or one artifact's whole name. [default: model]"
    )
    side_file: Annotated[SideFile | None, Flag("KEY=VALUE")] = setting(
        "Metadata for a consumer: name, attributes, sizes, values."
    )
    calibration_samples: Annotated[PositiveInt, Flag("N")] = setting("At most.", 128)
    out: Annotated[File | None, Flag("DIR", ("--output", "-o"))] = setting(
        "The bundle's folder. [default: NAME.truecast]"
    )
    target: Annotated[Choices, Flag("A,B")] = setting(
        "onnx, openvino, executorch-xnnpack, executorch-openvino, tensorrt, aoti. "
        "[default: onnx; the first two for optimize]",
        (),
    )
    precision: Annotated[Choices, Flag("A,B")] = setting(
        "fp32, bf16, fp16, int8, int8-dynamic, w8, w4. [default: fp32; optimize searches]", ()
    )
    full_range_int8: bool = setting(
        "Weights of 8 bits, not 7. Such a file is wrong on an x86 CPU without VNNI.", False
    )
    opset: Annotated[int | None, Flag("N")] = setting("The ONNX opset. [default: 20]")
    keep_samples: Annotated[Annotated[int, Field(ge=32)] | None, Flag("N")] = setting(
        "Store this many of your samples in the bundle, for verify to judge by."
    )
    pictures: bool = setting("Show image outputs for the worst samples in the report.", False)
    metadata: Annotated[dict[str, JsonValue], Flag("KEY=VALUE")] = setting(
        "Stored in the manifest.", {}
    )


class Searching(Group):
    objective: Annotated[Objective, BeforeValidator(lower)] = setting(
        "latency, throughput or size.", "latency"
    )
    batch_size: Annotated[PositiveInt | None, Flag("N")] = setting(
        "Time the files at this batch. [default: the example's]"
    )
    time_budget: Annotated[float, Field(gt=0), Flag("SECONDS")] = setting("For the search.", 300)


class SourceSettings(Reading, Interface, Calling, Loading):
    """All that turns a source into a model, and files into its inputs."""


class ModelSettings(Running, Sampling, SourceSettings):
    pass


class ExportSettings(Cluster, Judging, ModelSettings, Building):
    pass


class Settings(Searching, ExportSettings):
    pass


class FileSettings(Running, Shapes):
    artifact: Annotated[Names, Flag("ID")] = setting("Which of a bundle's files.", ())


class ComparingSettings(FileSettings, ModelSettings):
    against: Annotated[str | None, Flag("SOURCE|FILE")] = setting("The model, or another file.")


class VerifySettings(Judging, ComparingSettings):
    lossy: bool = setting("Judge the files as lossy, though their weights do not show it.", False)


class Timing(Group):
    warmup: Annotated[int, Field(ge=0), Flag("N")] = setting("Calls that are not counted.", 10)
    iterations: Annotated[PositiveInt, Flag("N")] = setting(
        "Fewer for a slow file, unless given.", 100
    )
    batch_size: Annotated[PositiveInt | None, Flag("N")] = setting("[default: as it was exported]")
    profile: bool = setting("Show the time of each kind of operator.", False)


class BenchSettings(Timing, ComparingSettings):
    pass


class Scoring(Group):
    batch_size: Annotated[PositiveInt | None, Flag("N")] = setting("[default: 8 where it is free]")
    limit: Annotated[PositiveInt | None, Flag("N")] = setting("Score only the first samples.")
    metric: Annotated[str | None, Flag("FILE.py:NAME")] = setting(
        "A function of one sample's output and label, which gives a number or a dict of them."
    )


class EvalSettings(Cluster, Scoring, ComparingSettings):
    pass


class RunSettings(Reading, FileSettings):
    out: Annotated[File | None, Flag("FILE", ("--output", "-o"))] = setting(
        ".npy, .npz, .pt, .safetensors or an image."
    )
    keep_outputs: Annotated[Names, Flag("A,B")] = setting("By name or by position from 0.", ())
    text_column: Annotated[Names, Flag("A[,B]")] = setting("In a table.", ())
    top: Annotated[PositiveInt, Flag("N")] = setting("How many labels to print.", 5)


class BuildSettings(Cluster):
    only: Annotated[Names, Flag("NAME")] = setting("Only these jobs.", ())
    overrides: Annotated[dict[str, Any], Flag("KEY=VALUE", ("--with",))] = setting(
        "Change a setting in every job, as in device=npu or bench.iterations=5.", {}
    )
    force: bool = setting("Redo even what has not changed.", False)
