"""The wire format is what the manual says, and `public` opens exactly the results that it names."""

import sys
from pathlib import Path

import pytest

from tests.support.daemons import ICEFLOW, Deployment, Squares, squares, until

CONSUMER = Path(__file__).with_name("consumer.py")

# `numbers` never ends, so that its results and those of `doubled` stay to be read.
STEPS = """
import iceflow as ice

class Numbers(ice.io.Source):
    def open(self, context, position):
        self.sent = bool(position)

    def read(self):
        records, self.sent = [] if self.sent else [1, 2, 3], True
        return records

    def position(self):
        return self.sent

class Double(ice.Actor):
    def on_recv(self, port, records, tag):
        self.send_by("out", [2 * n for n in records], tag)

def build():
    flow = ice.Flow("steps")
    numbers = flow.source(Numbers(), name="numbers", retain=True, public={numbers})
    numbers.apply(Double(), name="doubled", retain=True, public={doubled}).sink(ice.io.Lines({out!r}), name="write")
    return flow
"""
CONFIG = """
public: {everything}
actors:
  numbers: {{run: "steps.py:Numbers", retain: true, public: {numbers}}}
  doubled: {{run: "steps.py:Double", from: numbers, retain: true, public: {doubled}}}
  write: {{run: "iceflow.io:Lines", from: doubled, with: {{path: {out!r}}}}}
"""
RESULTS = {"numbers": ["1", "2", "3"], "doubled": ["2", "4", "6"]}


def read_from_outside(app, actor, keys):
    env = app.env | {"NDN_CLIENT_TRANSPORT": app.forwarder, "HOME": str(app.directory)}
    return app.spawn("consumer", [sys.executable, CONSUMER, app.app, actor, keys], env)


@pytest.mark.parametrize("public", [False, True])
def test_a_consumer_written_from_the_manual_reads_and_verifies_a_running_flow(tmp_path, uri, public):
    with Squares(tmp_path, uri, retain="1h", instances=2) as app:
        options = ["--public"] if public else []
        app.node("a", "--actors", "read,square/1", *options)
        b = app.node("b", "--actors", "square/2,write", *options)
        app.allow(30_000)  # compressed objects of several segments
        app.writes(30_000)
        b.kill()  # so that its retained objects and its new ones are under different content keys
        app.node("b", "--actors", "square/2,write", *options)
        consumer = read_from_outside(app, "square", app.keys("a") / "anchor.cert" if public else app.keys("viewer"))
        until(lambda: consumer.out.count("\n") == 30_000 or not consumer.running)
        app.ends(30_003, consumer)  # small ones, inside manifests that were awaited
        assert sorted(map(int, consumer.out.split())) == squares(30_003)


def write_flow(directory, target, *, everything=False, numbers=None, doubled=None):
    out = str(directory / "out")
    (directory / "steps.py").write_text(STEPS.format(numbers=numbers, doubled=doubled, out=out))
    words = {True: "true", False: "false", None: "null"}
    config = CONFIG.format(everything=words[everything], numbers=words[numbers], doubled=words[doubled], out=out)
    (directory / "flow.yaml").write_text(config)
    return directory / target


def open_results(app, anchor):
    """The actors whose records a reader with no key gets. Of the others, it must say that they are encrypted."""
    readers = {actor: read_from_outside(app, actor, anchor) for actor in RESULTS}
    until(lambda: all(reader.out.count("\n") == 3 or not reader.running for reader in readers.values()))
    for actor, reader in readers.items():
        if reader.out:
            assert reader.out.split() == RESULTS[actor]
        else:
            assert reader.exits(1).log.startswith(f"the results of {actor!r} are encrypted; give an issued key")
    return {actor for actor, reader in readers.items() if reader.out}


@pytest.mark.parametrize(
    ("target", "settings", "options", "expected"),
    [
        ("steps.py", {}, [], set()),
        ("steps.py", {"doubled": True}, [], {"doubled"}),
        ("steps.py", {"numbers": False}, ["--public"], {"doubled"}),
        ("flow.yaml", {"everything": True}, [], {"numbers", "doubled"}),
        ("flow.yaml", {"numbers": True}, [], {"numbers"}),
    ],
    ids=["by default", "a step", "all but a step", "a whole config", "an actor of a config"],
)
def test_a_reader_without_a_key_gets_only_a_daemons_public_results(tmp_path, uri, target, settings, options, expected):
    with Deployment(tmp_path, uri, write_flow(tmp_path, target, **settings)) as app:
        app.node("a", *options).says("hosting")
        assert open_results(app, app.keys("a") / "anchor.cert") == expected


@pytest.mark.parametrize(("options", "expected"), [([], set()), (["--public"], set(RESULTS))])
def test_a_reader_without_a_key_gets_a_runs_results_only_if_it_is_public(tmp_path, uri, options, expected):
    with Deployment(tmp_path, uri, write_flow(tmp_path, "steps.py")) as app:
        where = ["--app", app.app, "--forwarder", uri, "--state", tmp_path / "state", "--workers", 1]
        run = app.spawn("run", [*ICEFLOW, "run", app.target, *where, *options])
        until(lambda: (tmp_path / "out").exists() or not run.running)
        assert open_results(app, next((tmp_path / "state").rglob("anchor.cert"))) == expected
        run.popen.terminate()
        run.popen.wait()
