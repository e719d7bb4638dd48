"""What a field means does not depend on which parser its block was given to."""

import json
import os
import random
from contextlib import contextmanager
from unittest.mock import patch

import pyarrow as pa
import pytest

from iceflow.io import Csv, Jsonl
from iceflow.io.files.csv.blocks import CsvBlocks
from iceflow.io.files.typed import blocks
from iceflow.io.files.typed.conversion import Converter, text_array
from iceflow.io.files.typed.fields import BadField
from iceflow.io.files.typed.jsonl import TypedJsonl
from iceflow.io.files.typed.schema import ColumnTypes
from iceflow.io.notation import Notation
from iceflow.model.errors import InputError
from tests.io.harness import FakeContext, blocks_of, read_all, read_with_a_crash_after_every_commit

SEEDS = int(os.environ.get("ICEFLOW_TEST_SEEDS", "60"))

WHOLE = ["0", "7", "-12", "127", "007", "-0"]
FRACTIONS = [*WHOLE, "1.5", "-0.25", "22.3125", "1799999998.79"]
MOMENTS = ["2024-02-29T23:59:59", "1969-12-31 00:00:01"]
INSTANTS = ["2024-02-29T23:59:59Z", "1969-12-31 00:00:01+05:30"]
USUAL = {
    "str": ["a", "b c", "é", "", "NULL", "nan", "日本"],
    "large_string": ["a", ""],
    "int": WHOLE,
    "int8": WHOLE,
    "uint64": ["0", "18446744073709551615"],
    "float": [*FRACTIONS, "1e5"],
    "float32": FRACTIONS,
    "decimal": FRACTIONS,
    "decimal(5, 2)": [*WHOLE, "999.99"],
    "bool": ["true", "False", "1"],
    "date": ["2024-02-29", "1066-10-14"],
    "time": ["23:59:59", "00:00:00.25"],
    "time32[s]": ["23:59:59"],
    "datetime": [*MOMENTS, "2024-01-01T00:00:00.123456"],
    "timestamp[s]": MOMENTS,
    "timestamp[ns, tz=UTC]": [*MOMENTS, *INSTANTS, "2024-01-01T00:00:00.123456789Z"],
    "timestamp[ms, tz=Europe/Paris]": INSTANTS,
}
ODD = [
    *[
        "",
        " ",
        " 1",
        "1 ",
        "\t1",
        "\u00a01",
        "+1",
        "--1",
        "0x1F",
        "0X1",
        "1_000",
        "1.",
        ".5",
        "1.0",
        "1.000",
        "1,5",
        "1,234",
    ],
    *[
        "1.234,5",
        "1,234.5",
        "1 234",
        "1e",
        "1e999",
        "1e-999",
        "1e39",
        "3.4028235e38",
        "1d5",
        "1f",
        "\u22125",
        "\u0663",
        "128",
    ],
    *[
        "nan",
        "NaN",
        "-nan",
        "nan(1)",
        "inf",
        "-Infinity",
        "NULL",
        "null",
        "NA",
        "N/A",
        "9223372036854775808",
        "1000.001",
    ],
    *[
        "9" * 40,
        "0." + "1" * 20,
        "TRUE",
        "tRuE",
        "yes",
        "t",
        "2",
        "2023-02-29",
        "0000-01-01",
        "20240101",
        "2024-1-1",
        "24:00:00",
    ],
    *["23:59:60", "9:05", "2024-01-01T10", "2024-01-01T10:00", "2024-01-01T10:00:00+01", "2024-01-01T10:00:00+25:00"],
    *[
        "2024-03-31T02:30:00",
        "2024-10-27T02:30:00",
        "2024-01-01T10:00:00.1234567",
        "2300-01-01T00:00:00Z",
        "a\0b",
        "\ufeff1",
    ],
    *MOMENTS,
    *INSTANTS,
]
NOTATIONS = [{}, {}, {}, {"decimal": ","}, {"decimal": "."}, {"thousands": ","}, {"decimal": ",", "thousands": "."}]


def mutated(draw, text):
    at = draw.randrange(len(text) + 1)
    return text[:at] + draw.choice(["", *"0123456789" * 3, *"-+.,:eEZ x", "000"]) + text[at + draw.randrange(2) :]


def some_text(draw, kind, oddness):
    if draw.random() >= oddness:
        return draw.choice(USUAL[kind])
    return draw.choice(ODD) if draw.random() < 0.6 else mutated(draw, draw.choice(USUAL[kind]))


@pytest.mark.parametrize("kind", USUAL)
def test_arrow_converts_a_field_as_the_rule_does_or_not_at_all(kind):
    draw, schema, converted = random.Random(kind), ColumnTypes.checked({"a": kind}).schema, 0
    for notation, delimiter in [(None, ","), (None, ";"), (Notation(",", "."), ";"), (Notation(".", ","), ",")]:
        field = Converter(schema, notation, delimiter).fields["a"]
        texts = [*ODD, *USUAL[kind]]
        texts += [mutated(draw, mutated(draw, draw.choice(USUAL[kind]))) for _ in range(SEEDS)]
        for text in texts:
            if (column := field.column(text_array([text]))) is not None:
                converted += 1
                try:
                    assert shown(column) == shown(pa.array([field.value(text)], field.type)), text
                except BadField as error:
                    pytest.fail(f"Arrow takes {text!r}, {error}")
    assert converted > len(USUAL[kind])


def shown(column):
    return column.type, column.cast(pa.string()).to_pylist()


@contextmanager
def only_line_by_line():
    """Use neither Arrow's parsers nor its conversions."""

    def refuse(*_, **__):
        return None

    with (
        patch.object(CsvBlocks, "read_clean", refuse),
        patch.object(TypedJsonl, "read_clean", lambda self, wanted: self._note_keys()),
        patch("iceflow.io.files.typed.conversion.text_array", side_effect=UnicodeEncodeError("", "", 0, 0, "")),
    ):
        yield


def outcome(readable, read=read_all, instances=1):
    contexts = [FakeContext(on_error="skip", instance=n + 1, instances=instances) for n in range(instances)]
    try:
        rows = [repr(row) for context in contexts for row in read(readable, context)]
    except InputError as error:
        return str(error)
    return rows, sorted(repr(bad) for context in contexts for bad in context.bad)


def assert_read_alike(draw, readable):
    with only_line_by_line():
        expected = outcome(readable)
    with blocks_of(draw.choice([40, 300, 5000])), patch.object(blocks, "PIECE_BYTES", draw.choice([10, 100])):
        assert outcome(readable, instances=draw.randint(1, 3)) == expected
    with blocks_of(400), patch.object(blocks, "PIECE_BYTES", 60):
        assert outcome(readable, read_with_a_crash_after_every_commit) == expected


def some_kinds(draw):
    # Python's own types cannot show nanoseconds.
    kinds = [kind for kind in USUAL if "[ns" not in kind] + ["str", "int", "float"] * 4
    return {name: draw.choice(kinds) for name in ["a", "name", "é", "n"][: draw.randint(1, 4)]}


def some_types(draw, kinds):
    return {name: kinds[name] for name in draw.sample(list(kinds), draw.randint(1, len(kinds)))}


def write_lines(draw, path, lines, encoding="utf-8"):
    end = draw.choice(["\n", "\n", "\r\n", "\r"])
    data = (end.join(lines) + draw.choice([end, ""])).encode(encoding, "replace")
    path.write_bytes(data.replace(b"b c", b"b\xffc", draw.random() < 0.2))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_csv_reads_alike_in_blocks_and_line_by_line(seed, tmp_path):
    draw = random.Random(seed)
    kinds, delimiter, oddness = some_kinds(draw), draw.choice(",,;\t"), draw.choice([0.01, 0.1])
    separator, padding = delimiter + " " * (draw.random() < 0.2), delimiter * (draw.random() < 0.2)
    quoting = draw.choice([0, 0, 0.3])

    def field(kind):
        text = some_text(draw, kind, oddness)
        if draw.random() < oddness / 3:
            return draw.choice(['"{}"x', '"{}', '{}"', '"{}\n"', '"{}""q"', ' "{}"', '"{}" ', '""{}']).format(text)
        return f'"{text}"' if draw.random() < quoting or delimiter in text else text

    lines = [header := separator.join(kinds) + padding]
    for _ in range(40):
        lines.append(separator.join(map(field, kinds.values())) + padding)
        if draw.random() < oddness:
            bare = delimiter * (len(kinds) - 1)
            odd = ["", " ", '""', bare, bare + padding, header, "\ufeff" + header, lines[-1] + delimiter, "1"]
            lines.append(draw.choice([*odd, lines[-1] + "x", lines[-1] + delimiter + "x"]))
    encoding = draw.choice(["utf-8", "utf-8", "utf-8", "cp1252", "utf-16"])
    write_lines(draw, path := tmp_path / "in.csv", lines, encoding)
    options = draw.choice([{}, {}, {"fill": ""}, {"quote": None}, {"repeated_header": "keep"}]) | draw.choice(NOTATIONS)
    types = some_types(draw, kinds)
    assert_read_alike(draw, Csv(path, types=types, delimiter=delimiter, skip=0, encoding=encoding, **options))


ODD_JSON = [
    *[
        "null",
        "true",
        "[]",
        "{}",
        '{"a":1}',
        "NaN",
        "-NaN",
        "Inf",
        "Infinity",
        "-Infinity",
        "1e999",
        "1.0",
        "1E2",
        "-0",
        "01",
    ],
    *[
        '"\\ud800"',
        '"\\udc00"',
        '"\\ud83d\\ude00"',
        '"\\u0000"',
        '"\\x"',
        '"\t"',
        "'a'",
        "1.",
        "9" * 30,
        "[1,]",
        "-0.0",
    ],
    "[" * 5000 + "]" * 5000,
]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_json_lines_read_alike_in_blocks_and_line_by_line(seed, tmp_path):
    draw = random.Random(seed)
    kinds, oddness = some_kinds(draw), draw.choice([0.01, 0.1])

    def value(kind):
        if draw.random() < oddness:
            return draw.choice(ODD_JSON)
        text = some_text(draw, kind, oddness)
        is_bare = kind.startswith(("int", "uint", "float", "bool")) != (draw.random() < oddness)
        return text.lower().replace("007", "7") if is_bare else json.dumps(text, ensure_ascii=draw.random() < 0.5)

    lines = []
    for _ in range(40):
        names = [name for name in kinds if draw.random() < 0.9] + ["a"] * (draw.random() < oddness)
        lines.append(line := "{" + ", ".join(f'"{name}": {value(kinds[name])}' for name in names) + "}")
        if draw.random() < oddness:
            odd = ["", " ", "null", "[1]", "{}", line + line, f" {line} ", line + ",", line.replace(":", ":\n", 1)]
            lines.append(draw.choice([*odd, "\ufeff" + line, f'{line}{{"z": {{}}\n}}', line[:-1] + ",}"]))
    write_lines(draw, path := tmp_path / "in.jsonl", lines)
    assert_read_alike(draw, Jsonl(path, types=some_types(draw, kinds)))
