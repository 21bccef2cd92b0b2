"""What users store, and what they type."""

from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import truecast
from truecast.bundle.manifest import LossCheck, Manifest, ProbeCheck
from truecast.recipes.reading import read_recipe
from truecast.shapes import InputShape, Named

STORED = Path(__file__).with_name("bundles") / "version-1"
SEEDED = settings(derandomize=True, deadline=None)


def test_a_bundle_of_version_1_opens_whole():
    """Never write this bundle anew: it stands for those that users have."""
    manifest = Manifest.read(STORED)
    assert [each.id for each in manifest.artifacts] == ["onnxruntime-fp32", "onnxruntime-fp16"]
    assert (manifest.metadata, manifest.inputs[0].shape[0].high) == ({"team": "vision"}, 8)
    x = np.array([[1, -2, 3, 4], [0, 1, 0, -1]], np.float32)
    np.testing.assert_allclose(truecast.load(STORED)(x), np.maximum(2 * x + 1, 0))
    assert truecast.verify(STORED).passed
    (job,) = read_recipe(STORED / "recipe.json").values()
    assert (job.precision, job.opset, job.out) == (("fp32", "fp16"), 17, STORED)


NAMES = st.from_regex(r"[a-wyz_][a-wyz_0-9]{0,5}", fullmatch=True)
SIZES = st.integers(1, 10**9)


@st.composite
def axes(draw):
    low, usual, high = sorted(draw(st.lists(SIZES, min_size=3, max_size=3)))
    return Named(
        draw(NAMES), low, draw(st.sampled_from([high, None])), draw(st.sampled_from([usual, None]))
    )


@SEEDED
@given(NAMES, st.lists(SIZES | axes(), min_size=1, max_size=5), st.sampled_from([None, "int64"]))
def test_a_shape_is_read_as_it_was_written(name, dims, dtype):
    shape = InputShape(name, tuple(dims), dtype)
    assert InputShape.parse(str(shape)) == shape == InputShape.parse(str(shape).replace(",", " , "))


@SEEDED
@given(st.text("ax:,.=0129-[ ×", max_size=14))
def test_any_shape_is_sound_or_refused(text):
    try:
        shape = InputShape.parse(f"x:{text}")
    except truecast.UsageError as error:
        assert "--input" in str(error)
    else:
        assert all(
            d >= 1 if isinstance(d, int) else 1 <= d.low <= (d.high or d.low) for d in shape.dims
        )


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@SEEDED
@given(
    st.text(),
    st.dictionaries(st.text(), JSON, max_size=3),
    st.floats(allow_nan=False),
    st.lists(st.text()),
)
def test_a_manifest_survives_the_disk(tmp_path_factory, name, metadata, error, notes):
    stored = Manifest.read(STORED)
    check = ProbeCheck(sizes={name: 1}, values=name, output=name, grade="miss", error=error)
    loss = LossCheck(**dict(stored.artifacts[1].losses[0], mean_loss=error))
    artifact = stored.artifacts[0].model_copy(update={"checks": [check], "losses": [loss]})
    changes = {"model": name, "metadata": metadata, "notes": notes, "artifacts": [artifact]}
    manifest, folder = stored.model_copy(update=changes), tmp_path_factory.getbasetemp()
    (folder / "manifest.json").write_text(manifest.model_dump_json(), encoding="utf-8")
    assert Manifest.read(folder) == manifest
