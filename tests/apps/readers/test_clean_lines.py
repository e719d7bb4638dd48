"""Splitting clean lines as a whole gives just what reading them row by row gives, errors included."""

from collections import Counter
from random import Random
from unittest.mock import patch

import pytest
from iceflow.apps import edges
from iceflow.apps.edges import Edges
from iceflow.apps.graphs.blocks import EdgeBlocks
from iceflow.apps.graphs.labels import rows_of

import iceflow as ice
from tests.io.harness import FakeContext, blocks_of, read_all, read_with_a_crash_after_every_commit

ODD_IDS = ["", "%", "%1", "#", "#a", "7.0", "NaN", "-3", "from", "to", '"q"', "sep=", "e\u0301", "é", "\u037e", "a b"]
ODD_IDS += [*"\t,;|\r\0\x0b\x1c\x85\xa0\u2028\ufeff", "a\u3000", "\udcff"]


def random_file(random):
    """Return the bytes of a file that is clean but for a place or two, and the options for reading it."""
    delimiter, end = random.choice(" \t,;|"), random.choice(["\n", "\n", "\r\n"])
    form = random.choice(["{}", "n{}", "é{}", "http://x/%20?a={}"])
    rows = [[form.format(random.randrange(50)) for _ in "ab"] for _ in range(30)]
    for _ in range(random.randrange(3)):
        random.choice(rows)[random.randrange(2)] = random.choice(ODD_IDS)
    if random.random() < 0.3:
        rows[random.randrange(30)] = random.choice([["from", "to"], ["1"], ["1", "2", "3"], []])
    top, options = random.choice(
        [
            *[("", {})] * 3,
            ("", {"weights": "ignore"}),
            ("# Undirected\n", {}),
            *[(f"from{delimiter}to\n", options) for options in ({"header": True}, {"skip": 1}, {})],
        ]
    )
    text = top + end.join(map(delimiter.join, rows)) + random.choice([end, ""])
    return text.encode(errors="surrogateescape"), options | ({"delimiter": "|"} if delimiter == "|" else {})


def outcome(source):
    try:
        with blocks_of(64):
            records = read_all(source)
    except ice.InputError as error:
        return str(error)
    return {edge for block in records for edge in rows_of(block)} if type(source) is EdgeBlocks else Counter(records)


def test_random_files_with_odd_places(tmp_path):
    path = tmp_path / "edges"
    for seed in range(600):
        data, options = random_file(Random(seed))
        path.write_bytes(data)
        with patch.object(edges, "clean_ids", return_value=None):
            expected = outcome(Edges(str(path), **options))
        assert outcome(Edges(str(path), **options)) == expected, seed
        assert outcome(EdgeBlocks(str(path), **options)) == (expected if type(expected) is str else set(expected)), seed


@pytest.mark.parametrize("line", ["{} {}\n", "user_{},user_{}\r\n", "é{}\té{}\n"])
def test_only_the_top_and_the_surroundings_of_a_comment_are_read_row_by_row(tmp_path, line):
    half = "".join(line.format(n, n + 1) for n in range(20_000))
    (path := tmp_path / "edges").write_bytes(f"# top\n{half}# middle\n{half}".encode())
    checked, convert = [], edges.EdgeRows.convert
    with patch.object(edges.EdgeRows, "convert", lambda rows: checked.extend(rows.texts) or convert(rows)):
        assert len(read_all(Edges(str(path)))) == 40_000
    assert len(checked) < 4000

    path.write_bytes(f"{half}\n{half}lonely\n".encode())
    with pytest.raises(ice.InputError, match="edges:40002: an edge is two columns"):
        read_all(Edges(str(path)))


def test_a_batch_that_is_read_in_pieces_resumes_after_its_last_line(tmp_path):
    pairs = [(str(n), str(n + 1)) for n in range(200)]
    (tmp_path / "edges").write_text("".join(f"{a} {b}\r\n" + "# note\r\n" * a.endswith("00") for a, b in pairs))
    with blocks_of(101), patch.object(edges, "_PIECE_BYTES", 20):
        source = Edges(str(tmp_path / "edges"))
        assert read_with_a_crash_after_every_commit(source, FakeContext(tmp_path / "state")) == pairs
