"""Texts from lines, tables and JSON Lines, as people and programs save them."""

import io
import json
import sys

import pytest

from intarsia import FallbackWarning, IntarsiaError
from intarsia.inputs.items import Failure, read_argument, read_path

PAIRS = [("Où est le café?", 'He said "yes", twice'), ("two\nlines; one | cell", "€5")]
COMMAS = 'id,query,answer\n1,Où est le café?,"He said ""yes"", twice"\n2,"two\nlines; one | cell",€5\n'
SEMICOLONS = 'id;query;answer\n1;Où est le café?;"He said ""yes"", twice"\n2;"two\nlines; one | cell";€5\n'
TABS = 'id\tquery\tanswer\n1\tOù est le café?\tHe said "yes", twice\n2\t"two\nlines; one | cell"\t€5\n'
OBJECTS = [{"id": 1, "answer": answer, "query": query} for query, answer in PAIRS]
LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in OBJECTS)


def read(path, content, *columns):
    """Each text, or the message that stands for it."""
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [
        item.message.removeprefix(str(path)) if isinstance(item, Failure) else item.content
        for item in read_argument(str(path), columns)
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", COMMAS),
        ("a.CSV", SEMICOLONS),
        ("a.csv", f"sep=;\nOur queries;;\n;;\n{SEMICOLONS.replace('query', ' Query ')};;\n\n"),
        ("a.csv", COMMAS.replace("\n2", "\nid,query,answer\n2")),
        ("a.csv", COMMAS.replace('",€5', '" , €5')),
        ("a.tsv", TABS),
        ("a.txt", TABS),
        ("a.jsonl", LINES),
        ("a.jsonl", f"\n{LINES}\n\n"),
        ("a.json", json.dumps(OBJECTS, indent=2)),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, monkeypatch, name, text):
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")):
        content = text.replace("\n", newline).encode(encoding)
        assert read(tmp_path / name, content, "query", "answer") == PAIRS
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        assert [item.content for item in read_argument("-", ["answer"])] == [answer for _, answer in PAIRS]


def test_one_column_needs_no_quotes_and_one_key_no_name(tmp_path):
    assert read(tmp_path / "a.csv", 'text\na, b; c\n"d, ""e"""\n""\n```\n', "text") == [
        "a, b; c",
        'd, "e"',
        "",
    ]
    assert read(tmp_path / "a.tsv", 'n\t文本\n1\t"Big" news\n2\t"open\n3\tend', "文本") == [
        '"Big" news',
        '"open',
        "end",
    ]
    assert read(tmp_path / "a.jsonl", '{"body": "a"}\n{"body": " b"}') == ["a", " b"]
    assert read(tmp_path / "a.jsonl", '"a"\n"b"') == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("a.txt", b"caf\xc3", "not Unicode"),
        ("a.txt", b"a\0b", "NUL"),
        ("a.csv", b'2,"never closed', "quotation marks"),
        ("a.csv", b"2,one, two", "more cells"),
        ("a.csv", b"2", "ends before the column 'text'"),
        ("a.csv", b"2,\xff\xfe", "not Unicode"),
        ("a.jsonl", b'{"text": "cut', "not JSON"),
        ("a.jsonl", b'{"text": null}', "'text' is null"),
        ("a.jsonl", b'{"txet": "a"}', "no key 'text'"),
        ("a.jsonl", b"[1]", "must be an object"),
        ("a.jsonl", rb'{"text": "\ud83d"}', "not Unicode"),
    ],
)
def test_a_bad_row_keeps_its_place_and_loses_no_other(tmp_path, name, bad, message):
    header, form = {
        "a.txt": ("", "%s\n"),
        "a.csv": ("id,text\n", '1,"%s"\n'),
        "a.jsonl": ("", '{"text": "%s"}\n'),
    }[name]
    content = (header + form % "é").encode() + bad + ("\n" + form % "b" + form % "c").encode()
    first, error, *rest = read(tmp_path / name, content, *(["text"] if name != "a.txt" else []))
    assert [first, *rest] == ["é", "b", "c"]
    assert error.startswith(f", line {3 if header else 2}: ") and message in error


@pytest.mark.parametrize(
    ("name", "text", "columns", "message"),
    [
        (
            "a.csv",
            f"Title\n{SEMICOLONS}3;a;b\n4;c;d\n",
            [],
            "has the columns 'id', 'query', 'answer'.*--column",
        ),
        ("a.csv", f"Our queries,,\n{COMMAS}", [], "has the columns 'id', 'query', 'answer'"),
        ("a.csv", "Reviews,\nid,text\n1,good", [], "has the columns 'id', 'text'"),
        ("a.csv", ",text\n0,good\n1,bad", [], r"has the columns 'text'\."),
        ("a.csv", "text,\nGood value.,x\nBad.,y", [], r"has the columns 'text'\."),
        ("a.csv", "text\ngood, cheap\nbad, dear\nfine, too", [], r"has the columns 'text'\."),
        ("a.csv", "text\ngood,cheap\nbad,dear\nfine,too", ["txet"], "Did you mean 'text'"),
        ("a.csv", "id,type,body\n1,text,a\n2,image,b", ["text"], "no column 'text'.*body.*If line 2 is"),
        ("a.csv", "word\nplain\ntext\nbook", ["text"], "no column 'text'.*word.*If line 3 is"),
        ("a.csv", COMMAS, ["querry"], "no column 'querry'. Did you mean 'query'"),
        ("a.csv", "text,text\na,b", ["text"], "two columns named 'text'"),
        ("a.csv", "id,text\n", ["text"], "holds no inputs"),
        ("a.jsonl", LINES, [], "has the columns 'id', 'answer', 'query'"),
        ("a.jsonl", LINES, ["query", "anwser"], "Did you mean 'answer'"),
    ],
)
def test_an_unusable_table_says_why(tmp_path, name, text, columns, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(IntarsiaError, match=message):
        read_path(tmp_path / name, columns)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(tmp_path, encoding):
    lines = ["plain words " * 50] * 4000 + ["Müller zahlt 5 €", "plain", "déjà vu"]
    assert read(tmp_path / "a.txt", "\n".join(lines).encode(encoding)) == [line.strip() for line in lines]


def test_valid_utf_8_stays_intact_after_windows_1252(tmp_path):
    german = ["Die Größe der Häuser ändert sich über die Jahre."] * 30_000
    content = "\n".join(["Viel „Spaß“ damit", *german]).encode("cp1252") + "\n東京 café".encode()
    assert read(tmp_path / "a.txt", content) == ["Viel „Spaß“ damit", *german, "東京 café"]


def test_samples_come_from_all_over_a_long_file_and_from_a_folders_tables(tmp_path):
    (tmp_path / "a.csv").write_text("\n".join(["n", *map(str, range(20_000))]))
    (tmp_path / "README.md").write_text("Numbers.")
    with pytest.warns(FallbackWarning, match="README.md"):
        assert [item.content for item in read_path(tmp_path, ["n"])] == list(map(str, range(0, 20_000, 8)))


def test_whole_rows_between_two_stray_quotation_marks_are_no_cell(tmp_path):
    texts = ['"It opens', "and goes on", 'for 12"']
    table = "".join(f"{number}\t{text}\n" for number, text in enumerate(texts))
    assert read(tmp_path / "a.tsv", f"id\ttext\n{table}", "text") == texts


@pytest.mark.parametrize(
    "title", ["Reviews,\n", "Reviews, all of them\n", "Source,shop\nBy,Ann\n,\n", "Exported,2024-05-01\n"]
)
def test_a_title_as_wide_as_the_table_is_no_header(tmp_path, title):
    assert read(tmp_path / "a.csv", f"{title}id,text\n1,good\n2,text\n", "text") == ["good", "text"]


@pytest.mark.parametrize("table", ["id,text\n1,a\n,\n\n2,b\n,\n", "text\na\n\n\nb\n\n"])
def test_empty_rows_that_move_the_results_are_counted(tmp_path, table):
    with pytest.warns(FallbackWarning, match="2 empty rows among its inputs, from line 3"):
        assert read(tmp_path / "a.csv", table, "text") == ["a", "b"]
