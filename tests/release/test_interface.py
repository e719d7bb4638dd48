"""Promises of the first release's interface that cut across the parts, each in the form in which users were told it."""

import contextlib
import inspect
import json
import operator
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pytest

import iceflow as ice
from iceflow.cli.main import cli
from iceflow.config.target import load_draft
from iceflow.testing import ListSink, Simulation


def results(tset):
    tset.sink(sink := ListSink())
    Simulation(tset.flow).finish()
    return sink.records


class Distinct(ice.Actor):
    inputs, outputs = ("in",), ("out",)

    def on_recv(self, port: str, records: list, tag: ice.Tag) -> None:
        self.state.as_set("seen", tag=tag).update(records)
        self.notify_at(tag)

    def on_notify(self, tag: ice.Tag) -> None:
        self.send_by("out", list(self.state.as_set("seen", tag=tag)), tag)
        self.state.drop("seen", tag=tag)


PAIRS = [("a", 1), ("a", 2), ("b", 3)]
OPTIONS = {"name": "step", "instances": {"min": 1, "max": 2}, "retain": 60, "buffer_bytes": 2**20, "prefetch": False}


def windowed(pairs):
    return pairs.with_time(operator.itemgetter(1), lateness=0).window(ice.Fixed(10))


STEPS = {
    "map": (lambda t, **o: t.map(lambda pair: pair[1], **o), [1, 2, 3]),
    "flat_map": (lambda t, **o: t.flat_map(lambda pair: pair[:1], **o), ["a", "a", "b"]),
    "filter": (lambda t, **o: t.filter(lambda pair: pair[1] > 2, **o), [("b", 3)]),
    "map_batch": (lambda t, **o: t.map_batch(lambda batch: [len(batch)], size=1, **o), [1, 1, 1]),
    "key_by": (lambda t, **o: t.key_by(len, **o), [(2, pair) for pair in PAIRS]),
    "merge": (lambda t, **o: t.merge(t, **o), sorted(PAIRS * 2)),
    "distinct": (lambda t, **o: t.merge(t).distinct(**o), PAIRS),
    "apply": (lambda t, **o: t.merge(t).apply(Distinct(), **o), PAIRS),
    "stateful": (lambda t, **o: t.stateful(lambda s, v: (v, [s]), initial=0, **o), [("a", 0), ("a", 1), ("b", 0)]),
    "join": (
        lambda t, **o: t.join(t.filter(lambda pair: pair[0] == "b"), how="left", **o),
        [("a", (1, None)), ("a", (2, None)), ("b", (3, 3))],
    ),
    "reduce": (lambda t, **o: t.reduce(max, **o), [("b", 3)]),
    "gather": (lambda t, **o: t.gather(**o).map(sorted), [PAIRS]),
    "all_reduce": (lambda t, **o: t.all_reduce(max, **o), [("b", 3)]),
    "all_gather": (lambda t, **o: t.all_gather(**o).map(sorted), [PAIRS]),
    "keyed_reduce": (lambda t, **o: t.keyed_reduce(operator.add, **o), [("a", 3), ("b", 3)]),
    "keyed_gather": (lambda t, **o: t.keyed_gather(**o), [("a", [1, 2]), ("b", [3])]),
    "cache": (lambda t, **o: t.cache(as_=dict, **o), PAIRS),
    "iterate": (lambda t, **o: t.iterate(lambda loop, again: again, rounds=2, **o), PAIRS),
    "with_time": (lambda t, **o: t.with_time(operator.itemgetter(1), **o | {"instances": 1}), PAIRS),  # one split
    "window.reduce": (lambda t, **o: windowed(t).reduce(max, **o), [(("a", (0, 10)), 2), (("b", (0, 10)), 3)]),
    "window.gather": (lambda t, **o: windowed(t).gather(**o), [(("a", (0, 10)), [1, 2]), (("b", (0, 10)), [3])]),
}


@pytest.mark.parametrize("step", STEPS)
def test_every_step_takes_every_option(step):
    add, expected = STEPS[step]
    flow = ice.Flow("steps")
    add(flow.source(ice.io.Items(PAIRS), epoch=None, when_full="wait"), **OPTIONS).sink(sink := ListSink())
    assert "step" in Simulation(flow).finish()["actors"]
    assert sorted(sink.records) == expected


@pytest.mark.parametrize(
    ("link", "copies"), [("direct", 1), ("partition", 1), ("broadcast", 2), ("keyed_partition", 1)]
)
def test_a_link_is_a_method_and_an_argument_of_connect(link, copies):
    flow = ice.Flow("links")
    pairs = flow.source(ice.io.Items(PAIRS), name="pairs", instances=2)
    flow.actor(Distinct(), name="distinct", instances=2)
    flow.connect("pairs", "distinct.in", link=link, feedback=False)
    both = getattr(pairs, link)().map(tuple, instances=2).merge(flow.output("distinct"))
    assert sorted(results(both)) == sorted(PAIRS * 2 * copies)


@pytest.mark.parametrize(
    ("step", "fn", "expected"),
    [
        ("map", lambda key, table: table[key], [3]),
        ("flat_map", lambda key, table: list(table), ["a", "b"]),
        ("filter", lambda key, table: key in table, ["b"]),
        ("map_batch", lambda keys, table: [table[key] for key in keys], [3]),
    ],
)
def test_four_steps_take_side_inputs(step, fn, expected):
    flow = ice.Flow("sides")
    table = flow.source(ice.io.Items(PAIRS)).cache(as_=dict)
    assert sorted(results(getattr(flow.source(ice.io.Items(["b"])), step)(fn, inputs={"table": table}))) == expected


@ice.record
@dataclass
class Point:
    x: int


def test_every_type_of_record_crosses_processes_unchanged():
    sent = [None, True, 2**70, 0.5, "é", b"\0", (1,), [1], {1: 2}, {3}, datetime(2020, 1, 1, tzinfo=UTC)]
    sent += [np.arange(3), np.float32(1), Point(1)]
    got = ice.Flow("types").source(ice.io.Items(sent)).map(lambda record: record, instances=2).collect(workers=2)
    assert sorted(map(repr, got)) == sorted(map(repr, sent))


def test_a_yaml_actor_takes_every_option_and_a_report_has_its_shape(shell):
    shell.write("parts.py", "import iceflow as ice\n\n" + inspect.getsource(Distinct))
    shell.write("rows.csv", "a,1\na,1\nb,2\n")
    config = {
        "app": "one/two",
        "params": {"input": None, "output": "-"},
        "dimensions": {"query": 0, "path": []},
        "actors": {
            "read": {"run": "iceflow.io:Csv", "with": {"path": "${input}", "header": False}},
            "step": {"run": "parts.py:Distinct", "from": [{"actor": "read.out", "to": "in"}], **OPTIONS},
            "write": {"run": "iceflow.io:Jsonl", "with": {"path": "${output}"}, "from": "step"},
        },
        "nodes": {"a": {"actors": ["read", "write"]}},
    }
    shell.write("app.yaml", json.dumps(config))
    out = shell.run("app.yaml", "--report", "report.json", params={"input": "rows.csv"}).finish().out
    assert sorted(out.splitlines()) == ['["a","1"]', '["b","2"]']
    report = json.loads(shell.read("report.json"))
    assert report["app"] == "/one/two"
    assert [{"pid", "alive"} <= node.keys() for node in report["nodes"].values()] == [True]
    (row,) = report["actors"]["step"]["instances"]
    assert (row["instance"], row["node"], row["records_in"], row["records_out"]) == (1, "worker-1", 3, 2)
    assert {"bytes_fetched", "bytes_served", "backlog_bytes"} <= row.keys()


@pytest.mark.parametrize(
    "app",
    [
        "word-count input",
        "hamming count",
        "reach edges starts",
        "closure edges",
        "merge-sort input",
        "pagerank edges",
        "k-means points centers rounds",
        "svm train test rounds",
    ],
)
def test_an_app_needs_only_its_stated_parameters_and_takes_an_output(app):
    name, *needed = app.split()
    assert sorted(load_draft(name, {"output": "rows.tsv"}).needed) == sorted(needed)


LOOKING = ["status /a/b --json", "top /a/b", "tap /a/b actor", "scale /a/b actor 2", "drain /a/b node"]
NODE = "node t --name n --state s -p a=1 -p b=2 --forwarder tcp://127.0.0.1:1 --app /a --http 127.0.0.1:0 --report r"


@pytest.mark.parametrize(
    "line",
    [
        "run t -p a=1 -p b=2 --workers 2 --state s --forwarder unix:///f --app /a --http 127.0.0.1:0 --report r",
        f"{NODE} --keys k --actors A,B/2 --until-done",
        f"{NODE} --insecure --spare",
        "forwarder --listen unix:///f --listen udp://127.0.0.1:1 --route /a=tcp://127.0.0.1:2 --multicast /a",
        "keys init d --app /a/b",
        "keys issue d --node n --out e --admin",
        "check t",
        "graph t -o t.svg",
        "testbed run t.conf t -p a=1 --place a=b --place c=d --report r",
        *(f"{line} {access}" for line in LOOKING for access in ("--forwarder unix:///f --keys k", "--state s")),
    ],
)
def test_a_command_line_is_understood(line):
    command, words = cli, line.split()
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    with contextlib.closing(command.make_context("iceflow", words)) as parsed:
        assert parsed.params and not parsed.args
