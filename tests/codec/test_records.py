import dataclasses
import os
import random
import subprocess
import sys
import tracemalloc
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo, available_timezones

import msgpack
import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from iceflow.codec.payload import MAX_BATCH_BYTES, compress, decompress
from iceflow.codec.records import MAX_NESTING, decode_records, encode_records, pack, unpack
from iceflow.codec.types.record_classes import record
from iceflow.model.errors import Malformed, RecordError

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


@record
@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: object
    y: object = 0


def typed(value):
    """Equal for two values only if their types are too, at every level."""
    if isinstance(value, dict):
        inside = [(typed(k), typed(v)) for k, v in value.items()]
    elif isinstance(value, list | tuple):
        inside = [typed(item) for item in value]
    elif isinstance(value, set | frozenset):
        inside = sorted(repr(typed(item)) for item in value)
    elif isinstance(value, Point):
        inside = typed(value.x), typed(value.y)
    else:
        inside = repr(value)
    return type(value), inside


def form(code, *items):
    return [msgpack.ExtType(code, b""), *items]


atoms = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**200), 2**200),
    st.floats(),
    st.text("aé\0\ud83d\ude00😀", max_size=4),
    st.binary(max_size=4),
    st.datetimes(timezones=st.sampled_from([None, UTC, timezone(timedelta(hours=-3, seconds=1))])),
)
hashable = atoms | st.tuples(atoms, atoms) | st.frozensets(atoms, max_size=2)
values = st.recursive(
    hashable,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(hashable, inner, max_size=3),
        st.sets(hashable, max_size=3),
        st.builds(Point, inner, inner),
    ),
    max_leaves=6,
)


@seeded
@given(values)
def test_a_value_arrives_equal_and_with_its_types(value):
    assert typed(unpack(pack(value))) == typed(value)


@settings(seeded, max_examples=40)
@given(st.lists(st.tuples(st.tuples(atoms, atoms), values), min_size=4, max_size=6), st.lists(values, max_size=1))
def test_a_batch_of_tuples_arrives_whole_with_or_without_an_odd_one(rows, odd):
    assert typed(decode_records(encode_records(rows + odd))) == typed(rows + odd)


@pytest.mark.parametrize(
    "batch",
    [
        [],
        [()] * 5,
        [(1,)] * 5,
        [(1, 2)] * 5 + [[1, 2]],
        [(1, 2)] * 5 + [(1, 2, 3)],
        [(1, 2)] * 5 + ["ab"],
        [2**63 - 1, 2**63, 2**64 - 1, 2**64, -(2**63), -(2**63) - 1, -0.0, True, 1, 1.0],
        [Counter("hello"), {(1, 2): {None: ()}}],
    ],
)
def test_edge_cases_keep_their_types(batch):
    assert typed(decode_records(encode_records(batch))) == typed(batch)


def test_an_int_too_long_to_print_arrives():
    assert unpack(pack(-(7**20_000))) == -(7**20_000)


def test_the_bytes_are_those_in_the_manual():
    batch = [("a", 1), ("b", 2), ("c", 3), ("d", 4)]
    assert compress(encode_records(batch)).hex(" ") == "01 00 93 c7 00 02 94 a1 61 a1 62 a1 63 a1 64 94 01 02 03 04"
    assert msgpack.unpackb(encode_records(["x", {"n": 1.5}, [None]])) == ["x", {"n": 1.5}, [None]]


@pytest.mark.skipif("Europe/Berlin" not in available_timezones(), reason="this host has no time zone database")
def test_a_datetime_keeps_its_zone_and_its_side_of_a_clock_change():
    moment = datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))
    assert repr(unpack(pack(moment))) == repr(moment)


def test_a_datetime_in_a_zone_unknown_here_keeps_its_instant():
    raw = msgpack.packb(form(6, "2024-01-01T12:00:00+02:00", 0, "Nowhere/Land"))
    assert unpack(raw) == datetime(2024, 1, 1, 10, tzinfo=UTC)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(12.0).reshape(3, 4),
        np.arange(12, dtype=">i2").reshape(3, 4).T,
        np.arange(10)[::2],
        np.zeros((0, 3)),
        np.array(5),
        np.array([True, False]),
        np.array(["a", "bcd"]),
        np.array([1 + 2j]),
        np.array(["2024-01-01"], dtype="M8[ns]"),
        np.ones(2, dtype=np.dtype([("a", "u1"), ("b", "f8", (2,)), ("c", [("d", "i4")])], align=True)),
    ],
    ids=lambda array: f"{array.dtype.kind}{array.shape}",
)
def test_an_array_keeps_its_dtype_and_shape_and_can_be_written_to(array):
    back = unpack(pack(array))
    assert (type(back), back.dtype, back.shape) == (np.ndarray, array.dtype, array.shape)
    assert np.array_equal(back, array)
    assert back.flags.writeable and back.flags.aligned


def test_numpy_scalars_keep_their_types():
    scalars = [np.float64(1.5), np.float32(2), np.uint8(3), np.True_, np.str_(""), np.datetime64("2024-01-01")]
    assert typed(unpack(pack(scalars))) == typed(scalars)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (object(), "type object cannot be a record"),
        (type("Plain", (), {})(), r"Plain.*ice\.register"),
        (type("Stack", (list,), {})(), r"Stack.*list\(\.\.\.\)"),
        (defaultdict(random.random), r"defaultdict.*dict\(\.\.\.\)"),
        (iter([]), r"list\(\.\.\.\)"),
        (np.array([None]), "dtype object"),
        (np.ma.array([1]), "MaskedArray"),
    ],
)
def test_what_would_not_arrive_as_it_is_is_refused_with_a_remedy(value, words):
    with pytest.raises(RecordError, match=words):
        encode_records([(1, 2)] * 4 + [{"deep": [value]}])


def python(*arguments, cwd=None):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, check=True, capture_output=True, text=True).stdout


def test_a_class_has_one_name_whether_its_file_is_run_imported_or_loaded_by_path(tmp_path):
    (tmp_path / "shapes.py").write_text(
        "import sys\nfrom iceflow import record\nfrom iceflow.codec.records import pack\n"
        "@record\nclass Box:\n    side: int\n"
        "print(pack(Box(2)), 'numpy' in sys.modules)\n"
    )
    ways = [["shapes.py"], ["-c", "import shapes"], ["-c", "import runpy; runpy.run_path('shapes.py', None, 'flow')"]]
    (output,) = {python(*way, cwd=tmp_path) for way in ways}
    assert "shapes.Box(side)" in output
    assert output.endswith("False\n")  # NumPy was not imported


def test_an_unknown_or_changed_class_is_named():
    with pytest.raises(RecordError, match=r"os\.system.*@ice\.record"):
        unpack(msgpack.packb(form(7, "os.system(command)", "true")))
    with pytest.raises(RecordError, match=r"Point\(x,z\).*Point\(x,y\)"):
        unpack(msgpack.packb(form(7, "test_records.Point(x,z)", 1, 2)))


def test_two_packages_cannot_use_one_name():
    record(name="clash")(type("A", (), {"__module__": "first.models"}))
    with pytest.raises(RecordError, match="another name"):
        record(name="clash")(type("A", (), {"__module__": "second.models"}))


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: (v,), lambda v: {0: v}, Point])
def test_nesting_works_up_to_the_limit_and_whatever_is_encoded_can_be_decoded(wrap):
    value = []
    for depth in range(2, 1100):
        value = wrap(value)
        if depth == MAX_NESTING or depth > 1015:
            try:
                raw = pack(value)
            except RecordError as error:
                assert depth > MAX_NESTING and f"limit of {MAX_NESTING}" in str(error)
                return
            assert pack(unpack(raw)) == raw
    pytest.fail("no depth was refused")


@pytest.mark.parametrize("wrap", [lambda pairs: pairs, lambda pairs: ("key", pairs)])
def test_long_lists_of_tuples_inside_records_are_packed_by_column(wrap):
    pairs = [(n, (n, 0.5)) for n in range(100)]
    batch = [wrap(value) for value in (pairs, [*pairs, [1, 2]], [], None, tuple(pairs))]
    assert typed(decode_records(encode_records(batch))) == typed(batch)
    assert len(encode_records([wrap(pairs)] * 4)) < 4 * len(encode_records(pairs)) + 50


@pytest.mark.parametrize("links", [1, 200])
def test_a_record_that_contains_itself_is_refused(links):
    loop = []
    loop += [(loop, 0)] * links
    with pytest.raises(RecordError, match="contains itself"):
        pack(loop)


def test_a_record_of_50_mb_arrives_and_one_over_the_limit_is_refused():
    batch = [random.Random(1).randbytes(2**20) * 50]
    raw = encode_records(batch)
    assert decode_records(decompress(compress(raw), len(raw))) == batch
    with pytest.raises(RecordError, match=f"limit of {MAX_BATCH_BYTES} bytes"):
        encode_records([bytes(MAX_BATCH_BYTES)])


HOSTILE = {
    "nothing": b"",
    "not a list": b"\x01",
    "bytes left over": b"\x90\x00",
    "deep": b"\x91" * 5000 + b"\x00",
    "a huge array": b"\xdd\xff\xff\xff\xff",
    "arrays that each claim the whole input": b"\xdd\x00\x00\xff\xff" * 1000 + bytes(2**16),
    "a huge str": b"\x91\xdb\xff\xff\xff\xff",
    "bad UTF-8": b"\x91\xa1\xff",
    "a list as a dict key": b"\x91\x81\x90\x00",
    "a msgpack timestamp": b"\x91\xd6\xff\0\0\0\0",
    "an unknown marker": msgpack.packb([form(99)]),
    "a marker out of place": msgpack.packb([form(1, *form(1))]),
    "a marker as a dict value": msgpack.packb([{"a": form(1)[0]}, form(1)]),
    "one column": msgpack.packb(form(2, [1, 2])),
    "uneven columns": msgpack.packb(form(2, [1, 2], [1])),
    "a str as a column": msgpack.packb(form(2, "ab", [1, 2])),
    "an array of objects": msgpack.packb([form(8, "|O8", [1], bytes(8))]),
    "a field of objects": msgpack.packb([form(8, [["a", "O"]], [1], bytes(8))]),
    "a huge shape": msgpack.packb([form(8, "<f8", [2**40], bytes(8))]),
    "a length in place of a buffer": msgpack.packb([form(8, "|u1", [2**30], 2**30)]),
    "a path as a time zone": msgpack.packb([form(6, "2024-01-01T00:00:00+00:00", 0, "../x")]),
    "too few fields": msgpack.packb([form(7, "test_records.Point(x,y)", 1)]),
}


@pytest.mark.parametrize("case", HOSTILE)
def test_bad_bytes_are_malformed_and_allocate_little(case):
    tracemalloc.start()
    try:
        with pytest.raises(Malformed):
            decode_records(HOSTILE[case])
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**20
    finally:
        tracemalloc.stop()


def test_mutated_payloads_decode_or_raise_our_own_errors():
    """ICEFLOW_FUZZ_ROUNDS makes it run for longer."""
    rng = random.Random(1)
    samples = [[Point((1, 2**70), {3}), Counter("ab")], [np.ones((2, 1)), np.int8(1), np.ones(1, dtype="i1,f4")]]
    samples += [[datetime(2024, 1, 1, tzinfo=UTC), {(1,): frozenset("a")}], [("word", (1, 2.0))] * 60]
    raws = [encode_records(sample) for sample in samples]
    outcomes = Counter()
    for _ in range(int(os.environ.get("ICEFLOW_FUZZ_ROUNDS", 10_000))):
        raw = rng.choice(raws)
        data = bytearray(rng.choice([compress(raw), b"\1\0" + raw]))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 1, 1, 2])] = rng.choice([rng.randbytes(1), b"\xc7\0\2", b"\x92"])
        outcomes["tried"] += 1
        with suppress(Malformed, RecordError):
            size = len(data) - 2 if data[1] == 0 else len(raw)
            outcomes[type(decode_records(decompress(bytes(data), size)))] += 1
    assert outcomes.keys() == {"tried", list} and outcomes[list] < outcomes["tried"]


@pytest.mark.parametrize("size", [0, 100, 5000, 2**20])
def test_only_what_shrinks_is_compressed(size):
    noise, text = random.Random(size).randbytes(size), (b"to be or not " * size)[:size]
    assert compress(noise) == b"\1\0" + noise
    assert (len(compress(text)) < size / 10) == (size > 1000)
    assert [decompress(compress(raw), size) for raw in (noise, text)] == [noise, text]


@pytest.mark.parametrize(
    ("payload", "size"),
    [
        (compress(bytes(10_000)), 9_999),
        (compress(bytes(10_000)), 10_001),
        (compress(bytes(10_000))[:-1], 10_000),
        (compress(bytes(10_000)) + b"x", 10_000),
        (compress(b"abc"), 2),
        (b"\1\1" + zstandard.ZstdCompressor(write_content_size=False).compress(bytes(10_000)), 10),
        (b"\1\1\x28\xb5\x2f\xfd\xa0" + (2**28).to_bytes(4, "little") + b"\1\0\0", 2**28),
        (b"\2\0abc", 3),
        (b"", 0),
    ],
    ids=range(9),
)
def test_a_payload_that_is_not_what_was_promised_is_malformed(payload, size):
    with pytest.raises(Malformed):
        decompress(payload, size)


def test_a_promise_over_the_limit_is_refused_by_name():
    with pytest.raises(Malformed, match=f"limit of {MAX_BATCH_BYTES}"):
        decompress(compress(bytes(1000)), MAX_BATCH_BYTES + 1)


def test_compressing_sparingly_takes_only_large_payloads_that_shrink_a_lot():
    digits, repeats = random.Random(1).randbytes(50_000).hex().encode(), b"to be or not " * 10_000
    for raw, compressed in ((digits, False), (repeats[:10_000], False), (repeats, True)):
        payload = compress(raw, sparingly=True)
        assert (len(payload) < len(raw)) == compressed and len(compress(raw)) < len(raw)
        assert decompress(payload, len(raw)) == raw


def test_threads_can_compress_at_once():
    raws = [b"%d words " % i * 20_000 for i in range(100)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda raw: decompress(compress(raw), len(raw)), raws)) == raws
