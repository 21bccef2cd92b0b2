"""`run` on pairs of texts."""

import json

import numpy as np
import onnx
import pytest
import tokenizers

import truecast
from truecast.errors import UsageError


@pytest.fixture
def save_model(tmp_path):
    """Return a function that saves a model whose every score is the sum of the token ids."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 1, "b": 10, "c": 100}))
    backend.save(str(tmp_path / "tokenizer.json"))

    def save(score_count):
        model = onnx.parser.parse_model(f"""
            <ir_version: 10, opset_import: ["": 18]>
            sum (int64[1, N] input_ids, int64[1, N] attention_mask) => (float[1, {score_count}] y)
            <int64[2] shape = {{1, {score_count}}}> {{
                ids = Cast<to = 1>(input_ids)
                total = ReduceSum(ids)
                y = Expand(total, shape)
            }}""")
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return save


@pytest.mark.parametrize(
    ("score_count", "inputs", "pair", "expected"),
    [
        (1, ["a", "b"], None, [11]),
        (1, ["a", "b"], False, [1, 10]),
        (2, ["a", "b"], None, [1, 10]),
        (2, ["a", "b", "a", "c"], True, [11, 101]),
        (2, [("a", "b"), ["a", "c"], "c"], None, [11, 101, 100]),
    ],
)
def test_pairs_in_python(tmp_path, save_model, score_count, inputs, pair, expected):
    output = tmp_path / "y.npy"
    truecast.run(save_model(score_count), *inputs, pair=pair, tokenizer=str(tmp_path), out=output)
    assert np.load(output)[:, 0].tolist() == expected


def test_pairs_on_the_command_line(cli, tmp_path, save_model):
    def get_inputs(score_count, flag):
        result = cli(f"run {save_model(score_count)} a b --tokenizer {tmp_path} --json {flag}")
        return [answer["input"] for answer in json.loads(result.stdout)["answers"]]

    assert get_inputs(1, "") == get_inputs(2, "--pair") == ["a | b"]
    assert get_inputs(2, "") == get_inputs(1, "--no-pair") == ["a", "b"]
    with pytest.raises(UsageError, match="even number"):
        truecast.run(save_model(1), "a", pair=True, tokenizer=str(tmp_path))
