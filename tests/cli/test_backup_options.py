"""`replicas` and `failover` get from commands, configs and `Flow.run` to what each node is started with."""

import json
import math
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

import iceflow as ice
from iceflow.cli.main import cli, execute
from iceflow.config.failover import backup_flags, parse_failover

CONFIG = """\
actors:
  read: {run: "iceflow.io:Lines", with: {path: in.txt}}
  write: {run: "iceflow.io:Lines", with: {path: out.txt}, from: read, replicas: 3}
nodes:
  c: {actors: [read]}
  a: {labels: [gpu]}
  b: {actors: [write]}
"""
# This runs `iceflow-node` as far as the start of its daemon. The command takes over its process, so it needs its own.
SHOW_LAUNCH = """
import json, sys
import iceflow.node.daemon
from iceflow.cli.main import cli, execute

def show(launch):
    replicas = [spec.replicas for spec in launch.program.graph.actors.values()]
    print(json.dumps([replicas, launch.settings.failover_seconds, launch.settings.named_nodes]))
    sys.exit(0)

iceflow.node.daemon.Daemon = show
sys.exit(execute(cli, "iceflow", sys.argv[1:]))
"""
NODE = ("node", "copy.yaml", "--name=a", "--state=state", "--insecure")


class LaunchedError(Exception):
    """Ends a run when its workers would start. It holds each worker's replicas by actor, and its failover time."""


@pytest.fixture(autouse=True)
def without_workers(tmp_path, monkeypatch):
    def launcher(program, launches, *_):
        replicas = [spec.replicas for spec in program.graph.actors.values()]
        assert all(launch.program is program for launch in launches.values())
        raise LaunchedError(replicas, [launch.settings.failover_seconds for launch in launches.values()])

    monkeypatch.setattr("iceflow.local.run.WorkerLauncher", launcher)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    Path("copy.yaml").write_text(CONFIG)
    Path("in.txt").touch()


def copying():
    flow = ice.Flow("copy")
    flow.source(ice.io.Lines("in.txt")).sink(ice.io.Lines("out.txt"), replicas=3)
    return flow


def launched(**options):
    with pytest.raises(LaunchedError) as caught:
        copying().run(2, **options)
    return caught.value.args


@pytest.mark.parametrize(
    ("value", "seconds"),
    [(5, 5), (0.2, 0.2), ("200ms", 0.2), ("1.5", 1.5), (timedelta(minutes=2), 120), (1e20, 1e20), ("off", math.inf)],
)
def test_a_failover_time_means_the_same_after_it_has_been_passed_on(value, seconds):
    (flag,) = backup_flags(None, parse_failover(value))
    assert parse_failover(value) == parse_failover(flag.removeprefix("--failover=")) == seconds


def test_a_run_gives_both_to_its_workers_even_if_there_are_fewer_than_replicas():
    assert launched() == ([1, 3], [10, 10])
    assert launched(replicas=5, failover="500ms") == ([5, 3], [0.5, 0.5])
    assert launched(failover=math.inf) == ([1, 3], [math.inf, math.inf])


def test_both_may_change_on_a_resume():
    launched(state="state")
    assert launched(state="state", replicas=2, failover=1) == ([2, 3], [1, 1])


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *[("replicas", value) for value in (0, 6, 2.0, "2", True, None)],
        *[("failover", value) for value in (0, 0.19, "199ms", -1, math.nan, "soon", False, None)],
    ],
)
def test_a_run_refuses_a_bad_value_before_it_writes_anything(option, value):
    with pytest.raises(ice.ConfigError, match=f"`{option}` must be"):
        copying().run(state="state", **{option: value})
    assert not Path("state").exists()


def test_the_command_run_passes_both_on(monkeypatch):
    given = {}
    monkeypatch.setattr("iceflow.local.run.run_locally", lambda program, **options: given.update(options))
    for setup in ("log_to_stderr", "interrupt_on_termination", "gc.freeze"):
        monkeypatch.setattr(f"iceflow.cli.commands.run.{setup}", lambda *_: None)
    assert execute(cli, "iceflow", ["run", "copy.yaml", "--replicas=2", "--failover=off"]) == 0
    assert (given["replicas"], given["failover"]) == (2, math.inf)


@pytest.mark.parametrize(
    ("flags", "replicas", "seconds"), [((), 1, 10), (("--replicas=2", "--failover=500ms"), 2, 0.5)]
)
def test_a_daemon_is_told_both_and_the_nodes_of_its_config_in_their_order(flags, replicas, seconds):
    shown = subprocess.run([sys.executable, "-c", SHOW_LAUNCH, *NODE, *flags], stdout=subprocess.PIPE, timeout=60)
    assert json.loads(shown.stdout) == [[replicas, 3], seconds, ["c", "a", "b"]]


@pytest.mark.parametrize("command", [("run", "copy.yaml"), NODE, ("testbed", "run", "pair", "copy.yaml")])
@pytest.mark.parametrize(("flag", "says"), [("--replicas=6", "--replicas"), ("--failover=0.1", "at least 0.2 seconds")])
def test_a_command_refuses_a_bad_value(command, flag, says, capsys):
    assert execute(cli, "iceflow", [*command, flag]) == 2
    assert says in capsys.readouterr().err


def test_check_shows_a_steps_own_replicas_and_the_line_of_a_bad_value(capsys):
    assert execute(cli, "iceflow", ["check", "copy.yaml"]) == 0
    read, write = capsys.readouterr().out.splitlines()[1:3]
    assert "replica" not in read and write.endswith("; 3 replicas")
    Path("copy.yaml").write_text(CONFIG.replace("replicas: 3", "replicas: 6"))
    assert execute(cli, "iceflow", ["check", "copy.yaml"]) == 2
    assert "copy.yaml:3: `replicas` of 'write' must be a whole number from 1 to 5" in capsys.readouterr().err
