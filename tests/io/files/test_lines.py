import codecs
import gzip
import os
import re
import shutil
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iceflow.codec.records import pack, unpack
from iceflow.io import Lines
from iceflow.io.files.decoding.text import Charset, CommittedOptions, LinePosition, LineReader
from iceflow.model.errors import ConfigError, InputError, StoreError
from tests.io.harness import FakeContext, drain, open_source, read_all, read_with_a_crash_after_every_commit

MANY = [f"line {n} é {'x' * (n % 90)}" for n in range(50_000)]  # three blocks


@pytest.fixture
def file(tmp_path):
    return tmp_path / "in.txt"


@pytest.fixture
def context(tmp_path):
    return FakeContext(tmp_path / "state")


def position_after_one_read(readable, context):
    source = open_source(readable, context)
    records, position = source.read(), source.position()
    source.close()
    return records, unpack(pack(position))


@pytest.mark.parametrize("wrap", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("data", "lines"),
    [
        (b"", []),
        (b"\n", [""]),
        (b"\x1f", ["\x1f"]),
        (b"a\nb", ["a", "b"]),
        (b"a\r\nb\rc\n\r\n", ["a", "b", "c", ""]),
        (codecs.BOM_UTF8, []),
        ("\ufeffa\n\ufeff\ufeffb\ufeff\r\ufeffc\n\ufeff".encode(), ["a", "b\ufeff", "c"]),
        ("a\x0b\x0c\x1c\x85\u2028\0b\n".encode(), ["a\x0b\x0c\x1c\x85\u2028\0b"]),
    ],
)
def test_lines_end_at_lf_crlf_or_cr_and_nowhere_else(file, wrap, data, lines):
    file.write_bytes(wrap(data))
    assert read_all(Lines(file)) == lines


class Pieces:
    def __init__(self, data, size):
        self.pieces = [piece for at in range(0, len(data), size) for piece in (data[at : at + size], b"")]

    def read(self):
        return self.pieces.pop(0) if self.pieces else None


ENCODINGS = st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.text("a\r\né€\u0a0d😀", max_size=20), st.integers(1, 9), ENCODINGS, st.booleans(), st.booleans())
def test_neither_block_boundaries_nor_resuming_change_the_lines(text, size, encoding, bom, packed):
    data = ("\ufeff" * bom + text).encode(encoding)
    data = gzip.compress(data[:5]) + gzip.compress(data[5:]) + bytes(3) if packed else data
    lines, position, charset = [], LinePosition(), Charset("cp1252" if bom else encoding)
    while True:
        read = Pieces(data[position.raw_offset :], size).read
        reader = LineReader("in", read, position, charset, FakeContext(), CommittedOptions())
        while (ready := reader.advance()) is False:
            pass
        if ready is None:
            break
        lines, position = lines + reader.decode()[0], reader.position
    assert lines == [line.decode() for line in text.encode().splitlines()]
    assert position.lines == len(lines)


@pytest.mark.parametrize(("encoding", "broken"), [("euc_jp", b"\x8f"), ("gb18030", b"\x810")])
def test_a_last_line_that_ends_in_a_broken_character_is_not_lost(file, encoding, broken):
    file.write_bytes(b"a\nb" + broken + b"\n")
    assert read_all(Lines(file, encoding=encoding, errors="replace")) == ["a", "b\ufffd"]


def test_a_50_mb_line_arrives_whole(file):
    file.write_text(f"a\n{'é' * 25_000_000}\nb")
    assert [len(line) for line in read_all(Lines(file))] == [1, 25_000_000, 1]


def test_a_line_over_the_limit_is_refused(file, monkeypatch):
    monkeypatch.setattr("iceflow.io.files.decoding.text.MAX_LINE_BYTES", 1000)
    file.write_text("a\n" + "x" * 2**21)
    with pytest.raises(InputError, match=r"in.txt:2: a line is over the limit of 1000 bytes"):
        read_all(Lines(file))


def test_bytes_that_are_not_utf8_are_reported_with_line_and_options(file, context):
    file.write_bytes("\r\n".join(MANY).encode() + b"\r\ncaf\xe9\r\n")
    _, position = position_after_one_read(Lines(file), context)
    with pytest.raises(InputError, match=r"in.txt:50001: the byte 0xe9 is not UTF-8.*encoding=.*errors="):
        read_all(Lines(file), context, position)


def test_those_options_settle_it(file, context):
    file.write_bytes(b"a\ncaf\xe9\nb")
    assert read_all(Lines(file, encoding="cp1252")) == ["a", "café", "b"]
    assert read_all(Lines(file, errors="replace")) == ["a", "caf\ufffd", "b"]
    context.on_error = "skip"
    assert read_all(Lines(file), context) == ["a", "b"]
    assert [text for text, _ in context.bad] == [r"caf\xe9"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_is_named_as_such(file, encoding):
    file.write_text("ab\nc\n", encoding=encoding)
    with pytest.raises(InputError, match=f'in.txt:1: .*encoding="{encoding}"'):
        read_all(Lines(file))
    assert read_all(Lines(file, encoding=encoding)) == ["ab", "c"]


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (gzip.compress(tarfile.TarInfo("a.txt").tobuf()), "tar archive"),
        (b"PK\x03\x04\x14\0\n", "xlsx"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "xls "),
        (b"PAR1\x15\x04", "Parquet"),
        (gzip.compress(b"SQLite format 3\0"), "SQLite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_text_is_named_as_such_however_leniently_it_is_read(file, data, kind):
    file.write_bytes(data)
    with pytest.raises(InputError, match=f"in.txt is not text: .*{kind}"):
        read_all(Lines(file, encoding="latin-1"), FakeContext(on_error="skip"))


@pytest.mark.parametrize("line", ["PK", "PAR1,PAR2", "BZh9", "SQLite format 3"])
def test_text_may_begin_much_as_those_files_do(file, line):
    file.write_text(line)
    assert read_all(Lines(file)) == [line]


@pytest.mark.parametrize("damage", [b"\x00\xd8x\x00", b"x"], ids=["lone-surrogate", "odd-length"])
def test_damaged_utf16_is_reported_with_its_line(file, damage):
    file.write_bytes("a\nb\n".encode("utf-16") + damage)
    with pytest.raises(InputError, match=r"in.txt:3: some bytes are not UTF-16"):
        read_all(Lines(file))
    assert read_all(Lines(file, errors="replace"))[2].startswith("\ufffd")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": 7}, "`path` is the name of a file"),
        ({"path": ""}, "`path` is the name of a file"),
        ({"path": "a", "encoding": "utf-9"}, "no text encoding 'utf-9'"),
        ({"path": "a", "encoding": "cp500"}, "not supported"),
        ({"path": "a", "errors": "skip"}, "on_error"),
        ({"path": "a", "follow": "no"}, "True or False"),
        ({"path": "a", "errors": "replce"}, "did you mean 'replace'"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Lines(**arguments)


def test_a_glob_reads_its_files_in_order_and_keeps_their_lines_apart(tmp_path):
    (tmp_path / "sub.txt").mkdir()
    (tmp_path / "b.txt").write_bytes(gzip.compress(b"3\n"))
    (tmp_path / "a.txt").write_text("1\n2")
    (tmp_path / "empty.txt").touch()
    (tmp_path / "sub.txt/c.txt").write_text("4")
    assert read_all(Lines(tmp_path / "*.txt")) == ["1", "2", "3"]
    assert read_all(Lines(tmp_path / "**/*.txt")) == ["1", "2", "3", "4"]


def test_an_existing_file_with_glob_characters_is_that_file(tmp_path):
    (tmp_path / "a[1].txt").write_text("literal")
    (tmp_path / "a1.txt").write_text("matched")
    assert read_all(Lines(tmp_path / "a[1].txt")) == ["literal"]


def test_an_existing_directory_with_glob_characters_is_that_directory(tmp_path):
    for name in ("été [1]", "été 1"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.txt").write_text(name)
    assert read_all(Lines(tmp_path / "été [1]/*.txt")) == ["été [1]"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("im.txt", "there is no file .*did you mean 'in.txt'"), ("", "is a directory"), ("*.csv", "no file matches")],
)
def test_check_finds_what_cannot_be_read(tmp_path, file, name, message):
    file.touch()
    with pytest.raises(ConfigError, match=message):
        Lines(tmp_path / name).as_source().check()


def test_reading_resumes_exactly_within_and_between_files(tmp_path, context):
    (tmp_path / "a.txt").write_bytes("\r\n".join(MANY).encode())
    (tmp_path / "b.txt").write_bytes(gzip.compress("\n".join(MANY).encode(), 1))
    (tmp_path / "c.txt").write_text("last")
    assert read_with_a_crash_after_every_commit(Lines(tmp_path / "*.txt"), context) == [*MANY, *MANY, "last"]


def overwrite(file, at):
    before = file.stat()
    with file.open("r+b") as opened:
        opened.seek(at)
        opened.write(b"#")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("settled", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda file: overwrite(file, 500_000),
        lambda file: overwrite(file, 2_000_000),
        lambda file: os.truncate(file, 2_000_000),
        lambda file: file.write_text(file.read_text() + "more"),
        lambda file: (file.unlink(), file.write_text("other")),
        lambda file: file.unlink(),
    ],
    ids=["edit-in-read-part", "edit-in-unread-part", "cut", "grown", "replaced", "deleted"],
)
def test_a_changed_file_stops_the_resume(file, context, change, settled, monkeypatch):
    if settled:
        monkeypatch.setattr("iceflow.io.files.reading.inventory._STABLE_AFTER_NS", -(10**9))
    file.write_text("\n".join(MANY))
    _, position = position_after_one_read(Lines(file), context)
    written = file.stat().st_ctime_ns
    while settled and context.directory.stat().st_ctime_ns <= written:  # until the file system's clock has moved
        os.utime(context.directory)
    change(file)
    with pytest.raises(InputError, match=re.escape(str(file))):
        open_source(Lines(file), context, position)


def test_a_touched_or_copied_file_resumes(tmp_path, file, context):
    file.write_text("\n".join(MANY))
    first, position = position_after_one_read(Lines(file), context)
    os.replace(shutil.copy(file, tmp_path / "copy"), file)
    os.utime(file, (0, 0))
    assert first + read_all(Lines(file), context, position) == MANY


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: (d / "0007.txt").write_text("8"), "0007.txt has changed"),
        (lambda d: (d / "1999.txt").unlink(), "1999.txt is gone"),
        (lambda d: (d / "new.txt").touch(), "new.txt has been added"),
    ],
)
def test_among_thousands_of_files_the_position_is_small_and_the_changed_one_is_named(
    tmp_path, context, change, message
):
    for n in range(2000):
        (tmp_path / f"{n:04}.txt").write_text(str(n))
    records, position = position_after_one_read(Lines(tmp_path / "*.txt"), context)
    assert len(records) > 100
    assert len(pack(position)) < 100
    change(tmp_path)
    with pytest.raises(InputError, match=message):
        open_source(Lines(tmp_path / "*.txt"), context, position)


def test_a_change_is_detected_from_the_position_alone(file):
    file.write_text("a\n")
    _, position = position_after_one_read(Lines(file), FakeContext())
    file.write_text("b\n")
    with pytest.raises(InputError, match=r"in.txt has changed"):
        open_source(Lines(file), FakeContext(), position)


def test_a_file_that_is_cut_while_it_is_read_is_an_error(file):
    file.write_text("\n".join(MANY))
    source = open_source(Lines(file))
    source.read()
    file.write_text("")
    with pytest.raises(InputError, match="cut short"):
        drain(source)


def test_a_position_that_cannot_be_read_is_refused(file):
    with pytest.raises(StoreError, match="a stored position cannot be read"):
        open_source(Lines(file), position=(3, b"", 0))
