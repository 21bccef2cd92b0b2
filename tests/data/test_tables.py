"""Text as people save it gives the same rows, or a message that names the cause."""

import json
import tracemalloc

import pytest

from truecast.data.columns import ColumnSelector
from truecast.data.tables import open_table, read_rows
from truecast.errors import UsageError
from truecast.settings import Sampling

RECORDS = [{"text": 'a "fine", café', "label": 1}, {"text": "dull; long", "label": 0}]
BY_COLUMN = {key: [record[key] for record in RECORDS] for key in RECORDS[0]}
ROWS = [(('a "fine", café',), "1"), (("dull; long",), "0")]


def rows(tmp_path, name, text, encoding="utf-8", **flags):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return [row[1:] for row in read_rows(tmp_path / name, Sampling(**flags))]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'text,label\n"a ""fine"", café",1\ndull; long,0'),
        (
            "a.CSV",
            'Reviews, May\r\n\r\nLABEL; Sentence\r\n1;a "fine", café\r\n;\r\n0;"dull; long"\r\n',
        ),
        ("a.tsv", 'id\ttext\tlabel\n7\ta "fine", café\t1\nid\ttext\tlabel\n8\tdull; long\t0\n'),
        ("a.txt", 'text\tlabel\n"a ""fine"", café"\t1\n\ndull; long\t0\n'),
        (
            "a.jsonl",
            '{"Text": "a \\"fine\\", café", "label": 1}\n\n{"label": 0, "text": "dull; long"}',
        ),
        ("a.json", json.dumps(RECORDS)),
        ("a.json", json.dumps(RECORDS, indent=2, ensure_ascii=False).replace("\n", "\r\n")),
        ("a.json", "\n".join(map(json.dumps, RECORDS))),
        ("a.jsonl", json.dumps(RECORDS, indent=1)),
        ("a.json", json.dumps({"version": 1, "data": RECORDS, "count": 2})),
        ("a.json", json.dumps(BY_COLUMN)),
        ("a.json", json.dumps({key: dict(enumerate(v)) for key, v in BY_COLUMN.items()})),
    ],
)
def test_forms(tmp_path, name, text, encoding):
    assert rows(tmp_path, name, text, encoding) == ROWS


def test_a_stray_quote_in_a_tsv_swallows_no_rows(tmp_path):
    found = rows(tmp_path, "a.tsv", 'text\tlabel\n"so\t1\nwhat"\t0\n')
    assert found == [(('"so',), "1"), (('what"',), "0")]


def test_lines_pairs_and_chosen_columns(tmp_path):
    assert rows(tmp_path, "a.txt", "text, too\n\n b \n") == [(("text, too",), ""), (("b",), "")]
    assert rows(tmp_path, "a.csv", "hypothesis,premise\nb,a\n") == [(("a", "b"), "")]
    assert rows(tmp_path, "a.csv", "4;hi\n", text_column=2, label_column=1) == [(("hi",), "4")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "words,label\na,1\n", "--text-column"),
        ("a.csv", "text,label\na,1\nb, and c,0\n", "line 3: 3 cells for 2 columns"),
        ("a.csv", "text,label\n\n", "holds no text"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2, is not JSON"),
        ("a.json", '[{"text": "a"}, {"text": "b"', "element 2, is not JSON"),
        ("a.json", '[{"text": "a"}] x', "text follows the end of the array"),
        ("a.json", "[]", "holds no text"),
        ("a.csv", "tweet,intent\nnice,review\nwhere is it,query\n", "--text-column"),
        ("a.csv", "where is my order,query\nit broke,complaint\n", "--text-column"),
        ("a.csv", "tweet\nhello\nreview\nbye\n", "--text-column"),
        ("a.txt", "café", "save it as UTF-8"),
    ],
)
def test_what_is_unclear_is_named(tmp_path, name, text, message):
    with pytest.raises(UsageError, match=message):
        rows(tmp_path, name, text, "cp1252")


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.txt"])
def test_no_row_is_dropped_for_a_value(tmp_path, name):
    table = [["so so", word] for word in ("query", "review", "text", "label", "-1")]
    table += [["text", "0"], ["review", "category"], ["", "1"]]
    separator = "," if name == "a.csv" else "\t"
    text = "\n".join(map(separator.join, [["text", "label"], *table]))
    assert rows(tmp_path, name, text) == [((text,), label) for text, label in table]


def test_a_row_is_not_taken_for_the_header(tmp_path):
    lines = ["first", "text", "review\tcomment", "fourth", "fifth"]
    assert rows(tmp_path, "a.txt", "\n".join(lines)) == [((line,), "") for line in lines]
    assert rows(tmp_path, "a.csv", "text\na\ntext\n") == [(("a",), ""), (("text",), "")]


def test_json_arrays_of_strings_and_of_arrays(tmp_path):
    assert rows(tmp_path, "a.json", '["a", "b"]') == [(("a",), ""), (("b",), "")]
    pairs = rows(tmp_path, "a.json", '[["a", "b", 1]]', text_column="1,2", label_column=3)
    assert pairs == [(("a", "b"), "1")]


def write_large_table(path, row_count, encoding="utf-8"):
    texts = [f"café {index}\n{'x' * (index % 50)}." for index in range(row_count)]
    records = [{"text": text, "label": index % 3} for index, text in enumerate(texts)]
    content = {
        ".csv": "Title\n\ntext,label\n" + "".join(f'"{text}",1\r\n' for text in texts),
        ".jsonl": "\n".join(map(json.dumps, records)),
        ".json": json.dumps(records, ensure_ascii=False),
    }
    path.write_bytes(content[path.suffix].encode(encoding))
    return texts


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json"])
def test_random_access_gives_the_rows_of_iteration(tmp_path, monkeypatch, name, encoding):
    monkeypatch.setattr("truecast.data.rows._MAX_CHECKPOINT_COUNT", 16)
    texts = write_large_table(tmp_path / name, 1000, encoding)
    table = open_table(tmp_path / name, ColumnSelector(Sampling()))
    all_rows = list(table)
    assert [row.values for row in all_rows] == [(text,) for text in texts]
    indices = [0, 63, 64, 65, *range(999, 0, -37)]
    assert list(map(table.get_row, indices)) == [all_rows[index] for index in indices]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json"])
def test_memory_is_independent_of_the_row_count(tmp_path, monkeypatch, name):
    monkeypatch.setattr("truecast.data.rows._MAX_CHECKPOINT_COUNT", 16)
    write_large_table(tmp_path / name, 10_000)
    tracemalloc.start()
    try:
        assert len(open_table(tmp_path / name, ColumnSelector(Sampling()))) == 10_000
        assert tracemalloc.get_traced_memory()[1] < 300_000
    finally:
        tracemalloc.stop()
