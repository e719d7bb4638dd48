"""Packed input."""

import bz2
import gzip
import lzma

import pytest
import zstandard

from iceflow.io import Lines
from iceflow.model.errors import InputError
from tests.io.harness import (
    FakeContext,
    blocks_of,
    open_source,
    read_all,
    read_with_a_crash_after_every_commit,
)

LINES = [f"line {n} é" for n in range(300)]
DATA = "\n".join(LINES).encode()


@pytest.fixture(params=[gzip, bz2, lzma, zstandard], ids=lambda module: module.__name__)
def pack(request):
    return request.param.compress


@pytest.fixture
def file(tmp_path):
    return tmp_path / "no-suffix"


@pytest.mark.parametrize("size", [1, 100, 2**20])
def test_all_members_are_read_wherever_they_and_the_blocks_end(file, pack, size):
    file.write_bytes(pack(b"") + pack(DATA[:8]) + pack(b"") + pack(DATA[8:2000]) + pack(DATA[2000:]) + bytes(4))
    with blocks_of(size):
        assert read_all(Lines(file)) == LINES


def test_instances_that_restart_read_a_packed_file_once(file, pack):
    file.write_bytes(pack(DATA))
    with blocks_of(500):
        contexts = [FakeContext(instance=n + 1, instances=3) for n in range(3)]
        assert [line for c in contexts for line in read_with_a_crash_after_every_commit(Lines(file), c)] == LINES


def test_a_file_that_is_cut_anywhere_is_an_error_and_not_a_shorter_input(file, pack):
    whole = pack(DATA[:50])
    for size in range(1, len(whole)):
        file.write_bytes(whole + whole[:size])
        with pytest.raises(InputError, match=r"no-suffix is a .* file whose end is missing"):
            read_all(Lines(file), FakeContext(on_error="skip"))


def test_text_after_the_last_member_is_an_error(file, pack):
    file.write_bytes(pack(DATA) + b"a line that was appended\n")
    with pytest.raises(InputError, match="no-suffix is a damaged"):
        read_all(Lines(file))


def test_a_read_stays_small_however_well_the_file_is_packed(file, pack):
    file.write_bytes(pack((b"x" * 99 + b"\n") * 40_000))
    source = open_source(Lines(file))
    sizes = [len(batch) for batch in iter(source.read, None)]
    assert max(sizes) < 16_000 and sum(sizes) == 40_000


def test_zstandard_may_begin_with_a_frame_that_holds_no_data(file):
    file.write_bytes(b"P*M\x18\x04\0\0\0size" + zstandard.compress(DATA))
    assert read_all(Lines(file)) == LINES
