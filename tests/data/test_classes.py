"""The file of `--classes`, and how it must match the logits."""

import numpy as np
import pytest
import torch

import truecast
from truecast.data.classes import class_numbers, fit_classes, read_classes
from truecast.errors import UsageError

NAMES = ["ant", "bee", "cat"]


def load_classes(tmp_path, text, *outputs, **options):
    (path := tmp_path / "classes.csv").write_text(text, encoding="utf-8")
    return list(fit_classes(read_classes(path), outputs or [np.zeros((1, 3))], path, **options))


@pytest.mark.parametrize(
    "text",
    [
        "class_name\nant\nbee\ncat\n",
        "Label\r\nant\r\nbee\r\ncat",
        "# classes\nant\nbee\ncat",
        "0\nant\nbee\ncat",
        '"name"\n"ant"\n"bee"\n"cat"',
        "ant,,\nbee,,\n,,\ncat,,",
        ",0\n0,ant\n1,bee\n2,cat",
        "Insects and others\nid;name\n1;ant\n2;bee\n3;cat",
        "name,index\ncat,2\nant,0\nbee,1",
        "index,name,count\n0,ant,50\n1,bee,7\n2,cat,9",
        "id,name,status\n0.0,ant,checked\n,\n1.0,bee,checked\n2.0,cat,new",
        "0\tant\n1\tbee\n2\tcat",
        "names:\n  0: ant\n  1: bee\n  2: cat",
        "1 ant\n2 bee\n3 cat",
    ],
)
def test_headers_and_index_columns_are_removed(tmp_path, text):
    assert load_classes(tmp_path, text) == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ["name", "date", "amount"],
        ["0", "1", "2"],
        ["1 star", "2 stars", "3 stars"],
        ["none", "1 car", "2 bicycles"],
        ["class 0", "class 1", "class 2"],
        ["16:9", "4:3", "1:1"],
        [",", '"', ":"],
        ["n01440764 tench, Tinca tinca", "n01443537 goldfish", "n01484850 shark, man-eater"],
    ],
)
def test_names_that_resemble_a_table_are_kept(tmp_path, names):
    assert load_classes(tmp_path, "\n".join(names)) == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Animals\nant\nbee\ncat", "4 classes, from 'Animals' to 'cat', but the model has 3"),
        ("class_name\nant\nbee", "lists 2 classes"),
        ("ant,bee,cat", "lists 1 classes"),
        ("0\n1\n2\n3", "lists 4 classes"),
        ("1,ant\n2,bee\n5,cat", "gaps or repeats"),
    ],
)
def test_classes_that_do_not_match_the_logits_are_refused(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        load_classes(tmp_path, text)


def test_outputs_other_than_one_row_of_logits(tmp_path):
    text, labels = "ant\nbee\ncat", np.zeros(1, int)
    assert load_classes(tmp_path, "label\nno\nyes", np.zeros((1, 1))) == ["no", "yes"]
    assert load_classes(tmp_path, text, np.zeros((1, 64)), np.zeros((1, 3))) == NAMES
    assert load_classes(tmp_path, text, np.zeros((1, 4)), np.zeros(1), labels) == NAMES
    assert load_classes(tmp_path, f"label\n{text}", np.zeros((1, 3, 8, 8))) == NAMES
    with pytest.raises(UsageError, match="4 logits"):
        load_classes(tmp_path, text, np.zeros((1, 4)), labels)
    with pytest.raises(UsageError, match="lists 3 classes"):
        load_classes(tmp_path, text, np.zeros((1, 5, 8, 8)), are_logits=True)
    assert not fit_classes(NAMES, [np.zeros((1, 7))], None)


def test_labels_with_an_index_and_out_of_range():
    assert class_numbers({"2 bee", "cat"}, NAMES, True) == ({"2 bee": 1, "cat": 2}, None)
    numbers, note = class_numbers({"1", "3"}, NAMES, True)
    assert not numbers and "label 3 is out of range for 3 classes" in note


def test_an_export_refuses_wrong_classes_and_labels(tmp_path):
    (path := tmp_path / "classes.txt").write_text("\n".join(NAMES))
    x, settings = torch.ones(1, 2), {"out": tmp_path / "bundle", "classes": path}
    with pytest.raises(UsageError, match="the model has 4 logits"):
        truecast.export(torch.nn.Linear(2, 4), x, **settings)
    with pytest.raises(UsageError, match="has label 3, but there are 3 classes"):
        truecast.export(torch.nn.Linear(2, 3), x, data=[(x, torch.tensor([3]))], **settings)


@pytest.mark.parametrize("shape", [(1, 21, 8, 8), (1, 16, 9), (1, 12, 12, 21), (1, 2, 9, 9, 9)])
def test_classes_must_match_dense_logits(tmp_path, shape):
    with pytest.raises(UsageError, match="lists 3 classes"):
        load_classes(tmp_path, "\n".join(NAMES), np.zeros(shape))


@pytest.mark.parametrize(
    "shapes",
    [
        *([shape] for shape in [(1, 16, 3), (1, 4, 9, 9), (1, 7, 84), (1, 84, 8), (1, 300, 6)]),
        [(1, 24, 13, 13)],
        [(1, 39, 84), (1, 32, 16, 16)],
        [(1, 100, 92), (1, 100, 4)],
    ],
)
def test_background_classes_and_detectors_are_accepted(tmp_path, shapes):
    assert load_classes(tmp_path, "\n".join(NAMES), *map(np.zeros, shapes)) == NAMES
