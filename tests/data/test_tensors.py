import numpy as np
import pytest
import safetensors.numpy
import torch

from truecast.data.files import DataFiles
from truecast.data.reader import Reader
from truecast.data.samples import Sample, digest, read_checked
from truecast.errors import UsageError
from truecast.settings import Sampling
from truecast.spec import InputSpec

X, Y = np.random.default_rng(0).random((5, 3)), np.arange(5)
T = torch.from_numpy


def read(path, batch=1):
    specs = [InputSpec(name="x", dtype="float32", shape=(batch, 3))]
    samples = list(DataFiles(specs, Reader(), Sampling(data=path)).open().samples)
    return np.concatenate([read_checked(each, specs)[0] for each in samples]), samples


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("name", "save", "is_labelled"),
    [
        ("a.npy", lambda p: np.save(p, X), False),
        ("a.npy", lambda p: np.save(p, X[:, None]), False),
        ("a.npz", lambda p: np.savez(p, labels=Y, images=X), True),
        ("a.safetensors", lambda p: safetensors.numpy.save_file({"X": X, "y": Y}, p), True),
        ("a.pt", lambda p: torch.save((T(X), T(Y)), p), True),
        ("a.pt", lambda p: torch.save([{"x": row} for row in T(X)], p), False),
        ("", lambda p: [np.save(p / f"{k}.npy", row) for k, row in enumerate(X)], False),
    ],
)
def test_forms(tmp_path, name, save, is_labelled, batch):
    save(tmp_path / name)
    values, samples = read(tmp_path / name, batch)
    np.testing.assert_array_equal(values, X.astype(np.float32))
    assert [each.label for each in samples] == (list(Y) if is_labelled else [None] * 5)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": X, "b": X}, "but the inputs are"),
        ({"x": X[:, :2]}, r"a.npz\[0\], input 'x' must have shape"),
        ({"x": np.where(Y[:, None] == 3, np.nan, X)}, r"a.npz\[3\], 'x' holds NaN"),
        ({"x": X.astype(np.uint8)}, "is uint8, not float32"),
        ({"x": X.astype(object)}, "cannot read tensors"),
    ],
)
def test_misfits(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UsageError, match=message):
        read(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(2**31, "int32"), (-1, "uint8"), (2**63, "int64"), (2, "bool"), (1e5, "float16")],
)
def test_a_value_out_of_the_dtypes_range_is_refused(value, dtype):
    specs = [InputSpec(name="x", dtype=dtype, shape=(1,))]
    assert read_checked(Sample("a", lambda: [np.array([type(value)(1)])]), specs)[0] == 1
    with pytest.raises(UsageError, match=f"'x' holds {value}, which is out of range for {dtype}"):
        read_checked(Sample("a", lambda: [np.array([value])]), specs)


def test_digest_keeps_the_values_that_bundles_store():
    assert digest([np.arange(3, dtype="<i8"), np.ones(2, "<f4")]) == "3593abd3c76017d2"
