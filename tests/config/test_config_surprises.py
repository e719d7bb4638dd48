"""Configs that YAML, or a slip of the pen, would turn into something else than was meant."""

from datetime import time
from decimal import Decimal
from pathlib import Path

import pytest

import iceflow as ice
from iceflow.config.target import load_target

READER = 'reader: {run: "iceflow.io:Lines", with: {path: in.txt}}'
WRITER = 'writer: {run: "iceflow.io:Jsonl", with: {path: out.jsonl}'
ACTOR = """
from datetime import time
from decimal import Decimal
from pathlib import Path
import iceflow as ice

class Takes(ice.Actor):
    def __init__(
        self, flag=False, count=1, place=Path("."), price: Decimal = 0, at: time = None, names: dict[int, str] = None,
        anything=None,
    ):
        self.given = dict(flag=flag, count=count, place=place, price=price, at=at, names=names, anything=anything)

    def on_recv(self, port, records, tag): ...
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("takes.py").write_text(ACTOR)

    def load(*actors, top="", **params):
        Path("job.yaml").write_text(f"{top}\nactors:\n" + "".join(f"  {actor}\n" for actor in actors))
        return load_target("job.yaml", params).program

    return load


@pytest.mark.parametrize(
    ("actors", "words"),
    [
        ([READER, WRITER + "}"], r"job.yaml:4: 'writer' has no `from`.*nor 'reader'.*add `from`"),
        ([READER, WRITER + ", from: }"], "`from` of 'writer' is empty"),
        ([READER, WRITER + ", from: []}"], "`from` of 'writer' is empty"),
        ([READER, WRITER + ", from: [reader, reader]}"], "names 'reader' twice"),
        ([READER, READER.replace("reader", "other"), WRITER + ", from: reader}"], "'other'.*nothing reads it"),
    ],
)
def test_a_slip_in_the_wiring_is_refused_by_name(load, actors, words):
    with pytest.raises(ice.ConfigError, match=words):
        load(*actors)


def test_sources_that_only_other_flows_read_are_taken(load):
    assert list(load(READER).actors) == ["reader"]
    retained = READER.removesuffix("}") + ", retain: 5min}"
    assert len(load(retained, retained.replace("reader", "other")).actors) == 2


def taking(argument):
    return f'takes: {{run: "takes.py:Takes", from: reader, with: {{{argument}}}}}'


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("count: 010", 10),
        ('count: "5"', 5),
        ("count: 1e3", 1000.0),
        ('flag: "false"', False),
        ("place: 2030", Path("2030")),
        ("price: 0.10", Decimal("0.10")),
        ("at: 12:30", time(12, 30)),
        ("anything: !!str 1.10", "1.10"),
        ("anything: 1:30", "1:30"),
        ("anything: NO", "NO"),
    ],
)
def test_an_argument_gets_the_value_that_was_written(load, argument, value):
    given = load(READER, taking(argument)).actors["takes"].given[argument.partition(":")[0]]
    assert (given, type(given), str(given)) == (value, type(value), str(value))


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("flag: no", "must be true or false, not 'no'"),
        ("flag: 0", "must be true or false"),
        ("count: 1:30", "must be a whole number or a number"),
        ("price: cheap", "must be a number"),
        ("names: {1: a, 01: b}", "duplicate key: '01'"),
    ],
)
def test_an_argument_that_would_be_misread_is_refused(load, argument, words):
    with pytest.raises(ice.ConfigError, match=words):
        load(READER, taking(argument))


def test_a_parameter_that_would_be_ignored_is_refused(load):
    with pytest.raises(ice.ConfigError, match=r"-p output would have no effect"):
        load(READER, WRITER + ", from: reader}", top="params: {output: a}", output="b")
    with pytest.raises(ice.ConfigError, match=r'write "\$\{output\}"'):
        load(READER, WRITER.replace("out.jsonl", "$output") + ", from: reader}", top="params: {output: a}")


def test_a_number_in_quotes_is_that_number(load):
    reader = READER.removesuffix("}") + ', buffer_seconds: "1.5", buffer_bytes: "4096", epoch: "2"}'
    spec = load(reader).graph.actors["reader"]
    assert (spec.buffer_seconds, spec.buffer_bytes) == (1.5, 4096)
