"""Folders of images, as people really have them."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from truecast.data.files import DataFiles
from truecast.data.images import open_image, preprocess
from truecast.data.reader import Reader
from truecast.errors import UsageError
from truecast.search.evidence import Evidence
from truecast.settings import ModelSettings
from truecast.spec import Axis, InputSpec, Preprocessing

RNG = np.random.default_rng(0)


def spec(*shape, name="x", dtype="float32"):
    return InputSpec(name=name, dtype=dtype, shape=shape or (1, 3, 8, 8))


def opened(data, specs=None, known=(), **flags):
    specs, flags = specs or [spec()], ModelSettings.checked(data=data, **flags)
    return DataFiles(specs, Reader(classes=known).fitted(specs, flags), flags, 512).open()


def write(folder, *names, size=(8, 8), colour=None):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        noise = Image.fromarray(RNG.integers(0, 256, (*size, 3), np.uint8))
        (Image.new("RGB", size[::-1], colour) if colour else noise).save(folder / name, "PNG")


def labels(data):
    return [sample.label for sample in data.samples]


def test_labels_follow_the_models_classes_and_stray_files_are_passed_over(tmp_path):
    write(tmp_path, "val/Tabby_Cat/1.JPEG", "val/n00000007/2.png", "val/n00000007/._2.png")
    (tmp_path / "val" / "notes.txt").write_text("")
    classes = ["n00000007 emu", "dog", "n00000001 tabby, tabby cat"]
    assert labels(opened(tmp_path, known=classes)) == [2, 0]
    (tmp_path / "order.txt").write_text("\ufeffx\r\n\r\nn00000007\r\ntabby cat\r\n")
    assert labels(opened(tmp_path, classes=tmp_path / "order.txt")) == [2, 1]
    unknown = opened(tmp_path, known=["tabby cat"])
    assert labels(unknown) == [None, None] and "no accuracy" in unknown.note


@pytest.mark.parametrize(
    ("folders", "expected"),
    [(["0", "7"], [0, 7]), (["02", "11"], [2, 11]), (["10", "2"], [None] * 2)],
)
def test_numbered_folders_count_only_where_sorting_cannot_differ(tmp_path, folders, expected):
    write(tmp_path, *(f"{name}/a.png" for name in folders))
    assert labels(opened(tmp_path)) == expected


def test_a_name_that_two_classes_have_is_not_guessed(tmp_path):
    write(tmp_path, "crane/a.png")
    assert labels(opened(tmp_path, known=["n00000001 crane", "n00000002 crane"])) == [None]


def test_train_calibrates_and_val_judges(tmp_path):
    write(tmp_path / "data", *(f"{part}/{k}.png" for part in ("Train", "val") for k in range(40)))
    evidence = Evidence(opened(tmp_path / "data"), [spec()], tmp_path, 0, "choice")
    assert {each.name[:5] for each in evidence.calibration + evidence.choice} == {"Train"}
    assert len(evidence.verdict) == 40 and {each.name[:3] for each in evidence.verdict} == {"val"}


def test_linked_folders_are_followed_once(tmp_path):
    write(tmp_path, "store/a.png")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "cat").symlink_to(tmp_path / "store")
    (tmp_path / "store" / "loop").symlink_to(tmp_path / "data")
    assert labels(opened(tmp_path / "data", known=["dog", "cat"])) == [1]


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "png"), ("RGBA", "png"), ("P", "gif"), ("CMYK", "tif")]
)
def test_every_mode_gives_the_same_pixels(tmp_path, mode, suffix):
    Image.new("RGB", (4, 4), (51, 51, 51)).convert(mode).save(path := tmp_path / f"a.{suffix}")
    np.testing.assert_allclose(preprocess(open_image(path), Preprocessing()), 0.2)


def test_sixteen_bits_are_scaled_and_a_rotated_photo_is_turned(tmp_path):
    Image.fromarray(np.full((4, 4), 51 * 257, np.uint16)).save(tmp_path / "deep.png")
    np.testing.assert_allclose(preprocess(open_image(tmp_path / "deep.png"), Preprocessing()), 0.2)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (16, 8)).save(tmp_path / "turned.jpg", exif=exif)
    assert open_image(tmp_path / "turned.jpg").size == (8, 16)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize(
    ("dtype", "values", "white"),
    [
        ("int8", [-128, -1, 0, 127], 255),
        ("uint16", [0, 1, 256, 65535], 65535),
        ("int16", [-1000, -1, 1, 3000], 65535),
        ("int32", [-1000, 0, 1, 65535], 65535),
        ("uint32", [0, 1, 256, 65535], 65535),
        ("float32", [-0.5, 0, 0.001, 1], 1),
        ("int32", [-(2**31), 0, 70_000, 2**30], 65535),
        ("uint32", [0, 70_000, 2**31, 2**32 - 1], 65535),
        ("float32", [-1000, 0, 200, 3000], 1),
    ],
)
def test_tiff_values_have_one_scale(tmp_path, dtype, values, white, byte_order, compression):
    for name, row in (("a", values), ("b", values[1:3] * 2)):
        pixels = np.array([row], dtype)
        tifffile.imwrite(
            tmp_path / f"{name}.tif", pixels, byteorder=byte_order, compression=compression
        )
    data = opened(tmp_path, [spec(1, 3, 1, 4)], scale=white)
    for sample, row in zip(data.samples, (values, values[1:3] * 2), strict=True):
        np.testing.assert_allclose(sample.read()[0], np.broadcast_to(row, (1, 3, 1, 4)), rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "value", "input_dtype", "message"),
    [
        ("int32", 70_000, "uint8", "above white"),
        ("uint32", 2**32 - 1, "uint8", "above white"),
        ("float32", 200, "uint8", "above white"),
        ("float32", np.nan, "float32", "NaN"),
        ("int16", -1000, "uint8", "below black"),
    ],
)
def test_tiff_values_that_the_input_cannot_hold_are_refused(
    tmp_path, dtype, value, input_dtype, message
):
    tifffile.imwrite(tmp_path / "a.tif", np.full((8, 8), value, dtype))
    with pytest.raises(UsageError, match=message):
        opened(tmp_path, [spec(dtype=input_dtype)]).samples[0].read()


def test_flags_for_own_models(tmp_path):
    write(tmp_path, "a.png", size=(20, 30), colour=(30, 20, 10))
    flags = {"scale": "255", "mean": "10, 10, 10", "std": 2, "bgr": True, "resize": 10}
    (pixels,) = opened(tmp_path, [spec(1, 8, 8, 3)], **flags).samples[0].read()
    np.testing.assert_allclose(pixels, np.broadcast_to([0, 5, 10], (1, 8, 8, 3)))
    with pytest.raises(UsageError, match="--resize 4 cannot be cropped"):
        opened(tmp_path, resize=4)


def test_free_sides_keep_the_images_size_within_their_rules(tmp_path):
    write(tmp_path, "a.png", size=(70, 100))
    write(tmp_path, "b.png", size=(400, 200))
    sides = (Axis(name=name, low=32, high=128, multiple=32) for name in ("height", "width"))
    shapes = [each.read()[0].shape for each in opened(tmp_path, [spec(1, 3, *sides)]).samples]
    assert shapes == [(1, 3, 64, 96), (1, 3, 128, 64)]


def test_paired_folders(tmp_path):
    write(tmp_path, "Left/a.png", "Left/b.png", colour=(255, 255, 255))
    write(tmp_path, "right/a.JPG", "right/b.png", colour=(51, 51, 51))
    specs = [spec(name="left"), spec(name="right")]
    swapped = {"left": tmp_path / "right", "right": tmp_path / "Left"}
    for data, means in ((tmp_path, [1, 0.2]), (swapped, [0.2, 1])):
        assert [each.mean() for each in opened(data, specs).samples[1].read()] == pytest.approx(
            means
        )
    (tmp_path / "right" / "b.png").unlink()
    with pytest.raises(UsageError, match="right has no file named b"):
        opened(tmp_path, specs)


def test_an_empty_folder_and_a_broken_image_are_named(tmp_path):
    with pytest.raises(UsageError, match="holds no file"):
        opened(tmp_path)
    (tmp_path / "broken.jpg").write_bytes(b"\xff\xd8 cut short")
    with pytest.raises(UsageError, match=r"broken\.jpg"):
        opened(tmp_path).samples[0].read()


def test_sample_crops_are_grouped_by_photo():
    data = opened("sample")
    assert data.is_demonstration and len({sample.group for sample in data.samples}) == 16
    assert {sample.read()[0].shape for sample in data.samples[::12]} == {(1, 3, 8, 8)}
