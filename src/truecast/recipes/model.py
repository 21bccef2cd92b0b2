"""What a recipe holds: the settings that flags and Python have, and the steps after a bundle."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from truecast.fields import File, Group, Names, listed, setting
from truecast.settings import Scoring, Settings, Timing

Files = Annotated[tuple[File, ...], BeforeValidator(listed, json_schema_input_type=str | list[str])]
JOB_NAME = r"^\w[\w.-]*$"


class Evaluating(Scoring):
    data: File | None = setting("[default: the job's]")


class Answering(Group):
    inputs: Files
    out: File
    keep_outputs: Names = ()


class Job(Settings):
    source: str | None = setting("As on the command line.")
    command: Literal["export", "optimize"] = "export"
    compare: Files = setting("Other people's files, to report on beside the bundle's.", ())
    ship: Files = setting("More files or folders that the model reads, for a Ray node.", ())
    bench: Timing | bool = setting("Time the files beside PyTorch.", False)
    eval: Evaluating | bool = setting("Score the files beside PyTorch.", False)
    run: Answering | None = setting("Run the best file on these inputs.")


class Recipe(Job):
    """Its settings hold for every job that does not have its own."""

    jobs: dict[Annotated[str, Field(pattern=JOB_NAME)], Job | None] = setting(
        "Each gives a bundle, in a folder of its name under `out`.", {}
    )


def json_schema() -> dict[str, Any]:
    schema = Recipe.model_json_schema()
    schema["properties"]["$schema"] = {"type": "string"}
    return schema


if __name__ == "__main__":
    Path("docs/recipe.schema.json").write_text(json.dumps(json_schema(), indent=1) + "\n")
