"""Data sets as they are published: Parquet shards, splits, and metadata files beside them."""

import io
import json
import os
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import soundfile
import tokenizers
import torch
from PIL import Image

from truecast.data.files import DataFiles
from truecast.data.processors import Processor
from truecast.data.reader import Reader
from truecast.data.samples import batched, read_checked
from truecast.data.tokens import Encoder, Tokenizer
from truecast.errors import UsageError
from truecast.settings import Sampling
from truecast.spec import Axis, InputSpec

WORDS = ["?", "a", "b", "c", "d", "<pad>"]
LENGTH = Axis(name="length", high=3)
TEXT_SPECS = [
    InputSpec(name=name, dtype="int64", shape=(1, LENGTH))
    for name in ("input_ids", "attention_mask")
]
IMAGE_SPEC = InputSpec(name="x", dtype="float32", shape=(1, 3, 2, 2))
VECTOR_SPEC = InputSpec(name="x", dtype="float32", shape=(1, 2))
AUDIO_SPEC = InputSpec(
    name="input_values", dtype="float32", shape=(1, LENGTH.model_copy(update={"high": None}))
)


def create_backend():
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return backend


def open_data(path, specs=TEXT_SPECS, **reader_fields):
    tokenizer = Tokenizer(create_backend().to_str()) if specs is TEXT_SPECS else None
    return DataFiles(specs, Reader(tokenizer=tokenizer, **reader_fields), Sampling()).open(path)


def write_table(path, columns, class_names=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table(columns)
    if class_names:
        features = {"label": {"names": class_names, "_type": "ClassLabel"}}
        metadata = json.dumps({"info": {"features": features}})
        table = table.replace_schema_metadata({"huggingface": metadata})
    with path.open("wb") as file:
        if path.suffix == ".json":
            file.write(json.dumps(table.to_pylist()).encode())
        else:
            pq.write_table(table, file, **options)
    return path


def read_values(samples, specs=TEXT_SPECS):
    return [(read_checked(sample, specs)[0][0].tolist(), sample.label) for sample in samples]


def encode_image(level):
    Image.new("RGB", (2, 2), (level,) * 3).save(file := io.BytesIO(), "png")
    return file.getvalue()


def create_audio_reader():
    settings = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "do_normalize": False}
    return Processor(json.dumps(settings))


@pytest.mark.parametrize("suffix", [".parquet", ".json"])
@pytest.mark.parametrize("pattern", ["data/{}-0000{}-of-00002", "default/{}/000{}", "sst_{}.{}"])
def test_shards_and_splits(tmp_path, pattern, suffix):
    shards = [("train", 0, "a", 0), ("train", 1, "b", 1), ("test", 0, "c", -1)]
    for split, index, text, label in [*shards, ("validation", 0, "d", 1), ("extra", 0, "?", 0)]:
        path = tmp_path / (pattern.format(split, index) + suffix)
        write_table(path, {"idx": [7], "sentence": [text], "label": [label]})
    for name in ("README.md", "LICENSE.txt", "dataset_infos.json"):
        (tmp_path / name).write_text('["a b c"]\n' * 1000)
    data = open_data(tmp_path)
    assert read_values(data.samples) == [([1], 0), ([2], 1)]
    assert read_values(data.held_out) == [([4], 1), ([3], None)]
    assert "not used" in data.note and "extra" in data.note


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (["CONTRADICTION", "neutral", "entailment"], [2, 0, None, None]),
        (["yes", "maybe", "no"], [0, 2, None, None]),
        ([], [0, 2, None, None]),
        (["contradiction", "neutral", "implied"], [None] * 4),
    ],
)
def test_class_labels_are_matched_by_name(tmp_path, classes, expected):
    columns = {"hypothesis": ["b"] * 4, "premise": ["a"] * 4, "label": [0, 2, -1, None]}
    path = write_table(tmp_path / "a.parquet", columns, ["entailment", "neutral", "contradiction"])
    data = open_data(path, classes=classes)
    assert read_values(data.samples) == [([1, 2], label) for label in expected]
    assert bool(data.note) == (expected[0] is None)


def test_parquet_random_access_does_not_rescan_for_each_row(tmp_path, monkeypatch):
    labels = pa.array([str(index % 3) for index in range(20_000)]).dictionary_encode()
    columns = {"x": [[index, 0.5] for index in range(20_000)], "label": labels}
    data = open_data(
        write_table(tmp_path / "a.parquet", columns, row_group_size=9000), [VECTOR_SPEC]
    )
    passes, iterate = [], pq.ParquetFile.iter_batches
    monkeypatch.setattr(
        pq.ParquetFile, "iter_batches", lambda *a, **k: passes.append(a[2]) or iterate(*a, **k)
    )
    indices = [
        8999,
        9000,
        4097,
        17_999,
        8200,
        13_500,
        *range(0, 18_000, 4499),
        *range(17_999, 0, -4499),
    ]
    samples = map(data.samples.__getitem__, indices)
    assert read_values(samples, [VECTOR_SPEC]) == [([i, 0.5], i % 3) for i in indices]
    assert passes.count([0]) == 3 and passes.count([1]) <= 4 and [2] not in passes


@pytest.mark.parametrize("form", ["struct", "bytes", "path"])
def test_image_columns(tmp_path, form):
    (tmp_path / "a.png").write_bytes(content := encode_image(51))
    cell = {"struct": {"bytes": content, "path": "lost.png"}, "bytes": content, "path": "a.png"}
    write_table(tmp_path / "train.parquet", {"img": [cell[form]] * 2, "label": [1, 0]})
    data = open_data(tmp_path, [IMAGE_SPEC])
    images, labels = zip(*read_values(data.samples, [IMAGE_SPEC]), strict=True)
    np.testing.assert_allclose(images, np.full((2, 3, 2, 2), 0.2))
    assert labels == (1, 0) and data.guesses_pixels


def test_audio_columns(tmp_path):
    waveform = [0.5, -0.25, 0.125, 0.0]
    soundfile.write(file := io.BytesIO(), waveform, 16000, format="FLAC")
    for cell in ({"bytes": file.getvalue()}, {"array": waveform, "sampling_rate": 16000}):
        path = write_table(tmp_path / "a.parquet", {"audio": [cell], "text": ["a"]})
        data = open_data(path, [AUDIO_SPEC], sound=create_audio_reader())
        np.testing.assert_allclose(data.samples[0].read()[0], [waveform], atol=1e-4)


@pytest.mark.parametrize("name", ["a.parquet", "a.json"])
def test_numeric_columns(tmp_path, name):
    path = write_table(tmp_path / name, {"id": [9], "features": [[1, 2]], "y": [1]})
    assert read_values(open_data(tmp_path, [VECTOR_SPEC]).samples, [VECTOR_SPEC]) == [([1, 2], 1)]
    write_table(path, {"attention_mask": [[1, 0]], "labels": [[3, 4]], "input_ids": [[7, 8]]})
    (sample,) = open_data(path).samples
    assert np.array_equal(sample.read(), [[[7, 8]], [[1, 0]]]) and sample.label is None
    write_table(path, {"x": [[1.0, None]]})
    with pytest.raises(UsageError, match=f"{name}:1: the values for 'x' are missing"):
        open_data(path, [VECTOR_SPEC]).samples[0].read()


@pytest.mark.parametrize(
    "name",
    [
        *("README.txt", "readme_zh.txt", "LICENCE.txt", "MIT-LICENSE.txt", "NOTICE.txt"),
        *("LICENSES/CC0.txt", "classes.txt", "labels.json", "vocab.txt", "requirements.txt"),
    ],
)
def test_metadata_is_never_data(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('["a"]')
    with pytest.raises(UsageError, match="holds no file for this model"):
        open_data(tmp_path)
    (tmp_path / "license_plates.csv").write_text("text\nb\n")
    (tmp_path / "other.json").write_text('{"size": 1}')
    assert read_values(open_data(tmp_path).samples) == [([2], None)]


@pytest.mark.parametrize("name", ["train.arrow", "train.parquet", "train.csv.gz", "train.json"])
def test_unreadable_main_content_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(bytes(1000))
    (tmp_path / "prompts.txt").write_text("a\nb\n")
    with pytest.raises(UsageError, match=rf"main content.*{name}.*formats.*\.csv.*\.parquet"):
        open_data(tmp_path)


def test_annotations_are_not_the_main_content(tmp_path):
    for name in ("train/a.png", "cat/b.png"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(encode_image(0))
    for name in ("train/a.xml", "annotations.json", "weights.ckpt"):
        (tmp_path / name).write_bytes(bytes(10_000))
    data = open_data(tmp_path, [IMAGE_SPEC], classes=["train", "cat"])
    assert [sample.label for sample in data.samples] == [1, 0]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such file names")
@pytest.mark.parametrize("suffix", [".npy", ".pt", ".safetensors", ".parquet", ".json"])
def test_file_names_that_are_not_utf8(tmp_path, suffix):
    array, path = np.ones((1, 2), np.float32), tmp_path / f"a{suffix}"
    save = {
        ".npy": lambda: np.save(path, array),
        ".pt": lambda: torch.save(torch.tensor(array), path),
        ".safetensors": lambda: safetensors.numpy.save_file({"x": array}, path),
    }
    save.get(suffix, lambda: write_table(path, {"x": array.tolist()}))()
    path.rename(path.with_stem(os.fsdecode(b"caf\xe9")))
    (sample,) = open_data(tmp_path, [VECTOR_SPEC]).samples
    assert sample.name.startswith(f"caf\\xe9{suffix}")
    assert read_values([sample], [VECTOR_SPEC]) == [([1, 1], None)]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such file names")
def test_media_in_a_directory_whose_name_is_not_utf8(tmp_path):
    (directory := tmp_path / "class").mkdir()
    soundfile.write(directory / "a.wav", [0.5, 0.25], 16000)
    (directory / "a.png").write_bytes(encode_image(255))
    directory.rename(tmp_path / os.fsdecode(b"\xe9"))
    for spec, reader_fields in ((IMAGE_SPEC, {}), (AUDIO_SPEC, {"sound": create_audio_reader()})):
        data = open_data(tmp_path, [spec], **reader_fields)
        assert data.samples[0].name.startswith("\\xe9/a.") and data.samples[0].read()[0].all()
        assert data.note.encode()


@pytest.mark.parametrize("source", ["tokenizer.json", "tokenizer_config.json"])
def test_left_padding_and_truncation(tmp_path, source):
    backend = create_backend()
    if source == "tokenizer.json":
        backend.enable_padding(direction="left", pad_id=5, pad_token="<pad>")
        backend.enable_truncation(100, direction="left")
    else:
        sides = {"padding_side": "left", "truncation_side": "left"}
        (tmp_path / source).write_text(json.dumps(sides | {"pad_token": {"content": "<pad>"}}))
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer.named(str(tmp_path))
    encode = Encoder(tokenizer, TEXT_SPECS)
    ids, mask = batched([encode(["a b c d"]), encode(["a"]), encode([""])], encode.padding)
    assert ids.tolist() == [[2, 3, 4], [5, 5, 1], [5, 5, 5]]
    assert mask.tolist() == [[1, 1, 1], [0, 0, 1], [0, 0, 1]]
    fixed_specs = [spec.model_copy(update={"shape": (1, 4)}) for spec in TEXT_SPECS]
    assert Encoder(tokenizer, fixed_specs)(["a b"])[0].tolist() == [[5, 5, 1, 2]]


def write_texts(directory, texts):
    for name, text in texts.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


DOCUMENT_NAMES = [
    *("CC-BY-4.0.txt", "Apache-2.0.txt", "gpl-3.0.txt", "MIT.txt", "BSD-3-Clause.txt"),
    *("Read Me.txt", "read-me.txt", "ReadMeFirst.txt", "DatasetReadme.txt", "dataLicense.txt"),
]


@pytest.mark.parametrize("name", DOCUMENT_NAMES)
def test_license_and_readme_spellings(tmp_path, name):
    write_texts(tmp_path, {name: "a\n", "source.txt": "b\n"})
    assert read_values(open_data(tmp_path).samples) == [([2], None)]


@pytest.mark.parametrize(
    ("name", "text"), [("reviews.csv", "text\nb\n"), ("data/reviews.json", '[{"text": "b"}]')]
)
def test_loose_text_beside_a_table_is_not_data(tmp_path, name, text):
    write_texts(tmp_path, {name: text, "how to cite.txt": "a\n" * 100})
    assert read_values(open_data(tmp_path).samples) == [([2], None)]


def test_loose_text_beside_unreadable_data_is_not_data(tmp_path):
    write_texts(tmp_path, {"data.arrow": "x" * 30_000, "legal.txt": "a\n" * 10_000})
    with pytest.raises(UsageError, match=r"main content.*data\.arrow"):
        open_data(tmp_path)


def test_name_rules_spare_class_directories_and_splits(tmp_path):
    texts = {"leases/1.txt": "a", "leases/copyright_case.txt": "b", "licenses/doc.txt": "c"}
    write_texts(tmp_path / "a", texts | {"leases/README.txt": "d", "overview.txt": "d"})
    data = open_data(tmp_path / "a", classes=["leases", "licenses"])
    assert read_values(data.samples) == [([1], 0), ([2], 0), ([3], 1)]
    write_texts(tmp_path / "b", {"citation_train.json": '["a"]', "citation_test.json": '["b"]'})
    data = open_data(tmp_path / "b")
    assert read_values([*data.samples, *data.held_out]) == [([1], None), ([2], None)]
