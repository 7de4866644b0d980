import pytest
from hypothesis import given
from hypothesis import strategies as st

from intarsia import IntarsiaError, files


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "a.txt").write_bytes(f"café{newline}東京".encode(encoding))
    assert files.read_text(tmp_path / "a.txt") == "café\n東京"


@pytest.mark.parametrize("text", ["one\ncafé", "Größe;Preis\nMüller;1\xa0200 €\n", "¿Dónde está el niño?"])
def test_what_excel_saves_on_windows_is_read(tmp_path, text):
    (path := tmp_path / "a.txt").write_bytes(text.encode("cp1252"))
    assert files.read_text(path) == "".join(files.read_lines(path)) == text


@given(
    st.text("a é東😀\n,→€Ж“½™\xa0─Ã§", max_size=12),
    st.sampled_from([1, 30]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_unicode_is_never_taken_for_a_code_page(tmp_path, text, repeats, encoding):
    (path := tmp_path / "a.txt").write_bytes((text := text * repeats).encode(encoding))
    assert files.read_text(path) == "".join(files.read_lines(path)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("start", ["", "a", "ab"])
def test_a_long_file_is_read_wherever_its_sample_ends(tmp_path, encoding, start):
    text, mark = start + "é→😀 ok" * 100_000, "\ufeff" if encoding.endswith("be") else ""
    (path := tmp_path / "a.txt").write_bytes((mark + text).encode(encoding))
    assert "".join(files.read_lines(path)) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Всё хорошо", "cp1251"), ("東京は首都です。", "cp932"), ("北京是中国的首都。", "gbk")],
)
def test_an_unknown_encoding_is_named_with_its_line(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_bytes(f"one\n{text}".encode(encoding))
    with pytest.raises(IntarsiaError, match=r"line 2.*UTF-8"):
        files.read_text(tmp_path / "a.txt")


def test_damaged_utf_8_is_not_read_as_a_code_page(tmp_path):
    (tmp_path / "a.txt").write_bytes(f"A café. {'Plain words. ' * 50}\né".encode()[:-1])
    with pytest.raises(IntarsiaError, match=r"line 2.*UTF-8"):
        files.read_text(tmp_path / "a.txt")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), files.atomic_path(path) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("file", "old")]


def test_a_damaged_cache_entry_is_rebuilt():
    builds = []

    def build(path):
        builds.append(path)
        path.write_text("good")

    files.cached_file("test", "entry", build)
    files.cached_file("test", "entry", build).write_text("bad!")
    assert len(builds) == 1
    assert files.cached_file("test", "entry", build).read_text() == "good"

    files.remember("test", "key", {"ms": 1.5})
    assert files.recall("test", "key") == {"ms": 1.5}
    entry = files.cache_folder("test") / "key.json"
    entry.write_text(entry.read_text().replace("1.5", "9.5"))
    assert files.recall("test", "key") is None
