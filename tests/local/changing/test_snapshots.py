"""Snapshots of an `iceflow run`: restoring one gives exact output, and one that is not whole is refused."""

import gzip
import json
import os
import shutil
import stat
from contextlib import closing

import pyarrow.parquet
import pytest

from iceflow.cluster.snapshots.directory import SnapshotWriter, open_snapshot
from iceflow.model.errors import ConfigError
from iceflow.model.graph import InstanceId
from tests.local.changing.kills import KILLS, Kills
from tests.local.meters import MetersInRun
from tests.local.tally import FLOWS, set_tap
from tests.store.helpers import flip
from tests.support.runs import Shell


@pytest.fixture(scope="module")
def taken(tmp_path_factory):
    """A run that was killed after the snapshots `first` and `second`. The first went into an open directory."""
    with closing(Shell(tmp_path_factory.mktemp("taken"))) as shell:
        meters = MetersInRun(shell)
        meters.start()
        (shell.directory / "first").mkdir()
        (shell.directory / "first").chmod(0o777)
        for name in ("first", "second"):
            meters.advance()
            meters.command("snapshot", name).finish()
        meters.advance()
    return shell.directory


def test_a_snapshot_is_private(taken):
    for snapshot in (taken / "first", taken / "second"):
        assert stat.S_IMODE(snapshot.stat().st_mode) == 0o700
        assert {stat.S_IMODE(file.stat().st_mode) for file in snapshot.iterdir()} == {0o600}


def test_one_snapshot_is_restored_twice_onto_other_numbers_of_workers(shell, taken):
    shutil.copytree(taken, shell.directory, dirs_exist_ok=True)
    meters = MetersInRun(shell)
    assert "did not begin from this snapshot" in meters.start("--restore", "first").refusal(2)
    for meters.workers in (3, 1):
        meters.state, meters.limit = f"state-{meters.workers}", 25
        meters.params["weight"] = meters.weights[25] = 10 * meters.workers
        meters.let_in(5)
        meters.start("--restore", "first", "--upgrade")
        meters.end()


def test_any_damage_to_any_file_is_refused(tmp_path, taken):
    copy = shutil.copytree(taken / "first", tmp_path / "copy")
    files = sorted(copy.iterdir())
    assert len(files) > 10 and open_snapshot(copy)
    for file, neighbour in zip(files, [*files[1:], files[0]], strict=True):
        whole = file.read_bytes()
        cut = [b"", whole[:8], whole[: len(whole) // 2], whole[:-2]]
        flipped = [flip(whole, at) for at in (0, 7, len(whole) // 2, len(whole) - 1)]
        swapped = {neighbour.read_bytes(), (taken / "second" / file.name).read_bytes()} - {whole}
        for content in (*cut, *flipped, *swapped, whole + b"\0", None):
            file.unlink() if content is None else file.write_bytes(content)
            with pytest.raises(ConfigError, match=r"is damaged|only a part of one"):
                open_snapshot(copy)
        file.write_bytes(whole)


@pytest.mark.parametrize(("fault", "words"), [("format", "has format 2"), ("cut", "is damaged"), ("flow", "--upgrade")])
def test_a_refused_restore_touches_no_output_and_stores_no_run(shell, taken, fault, words):
    shutil.copytree(taken, shell.directory, dirs_exist_ok=True)
    meters, written = MetersInRun(shell, weight=2 if fault == "flow" else 1), shell.read("out")
    if fault == "format":
        shell.write("first/snapshot.json", json.dumps({"format": 2}))
    elif fault == "cut":
        max((shell.directory / "first").iterdir()).write_bytes(b"")
    meters.state = "new"
    assert words in meters.start("--restore", "first").refusal(2)
    assert shell.read("out") == written and not list(shell.directory.glob("new/[!i]*"))


def test_a_snapshot_never_writes_over_another_and_leaves_nothing_when_it_fails(tmp_path, taken):
    with pytest.raises(ConfigError, match="already holds a snapshot"):
        SnapshotWriter(taken / "first")
    with pytest.raises(ConfigError, match="already holds '"):
        SnapshotWriter(taken)
    with closing(SnapshotWriter(tmp_path / "new")) as writer:
        writer.keep(InstanceId("step", 1), b"part")
        with pytest.raises(ConfigError, match="another snapshot is being written"):
            SnapshotWriter(tmp_path / "new")
        assert len(list((tmp_path / "new").iterdir())) == 1
    assert not list(tmp_path.iterdir())


def test_packed_and_parquet_files_and_a_pipe_are_exact_after_a_restore(shell):
    shell.write(
        "job.py",
        """
        import iceflow as ice

        def build():
            flow = ice.Flow("job")
            rows = flow.source(ice.io.Lines("-")).map(lambda line: {"n": int(line)})
            for sink in (ice.io.Parquet("out.parquet"), ice.io.Jsonl("out.jsonl.gz"), ice.io.Csv("out.csv")):
                rows.sink(sink)
            rows.filter(lambda row: row["n"] > 2).sink(ice.io.Jsonl("late.jsonl"))
            return flow
        """,
    )
    run = shell.run("job.py", "--state", "state", stdin=-1)
    run.popen.stdin.write(b"1\n2\n")
    run.popen.stdin.flush()
    run.until(lambda: shell.read("out.csv").count("\n") == 3)
    shell.iceflow("snapshot", "job", "snapshot", "--state", "state").finish()
    run.popen.communicate(b"7\n8\n9\n")
    run.finish()
    run = shell.run("job.py", "--restore", "snapshot", "--workers", 2, stdin=-1)
    run.popen.communicate(b"1\n2\n3\n")
    run.finish()
    rows = [{"n": n} for n in (1, 2, 3)]
    assert pyarrow.parquet.read_table(shell.directory / "out.parquet").to_pylist() == rows
    assert list(map(json.loads, gzip.decompress((shell.directory / "out.jsonl.gz").read_bytes()).splitlines())) == rows
    assert shell.read("out.csv").split() == ["n", "1", "2", "3"] and json.loads(shell.read("late.jsonl")) == rows[2]


def test_an_endless_flow_empties_a_file_that_it_had_not_begun_and_asks_before_it_cuts_a_shared_one(shell):
    shell.write(
        "job.py",
        """
        import iceflow as ice

        def build():
            flow = ice.Flow("job")
            lines = flow.source(ice.io.Lines("in", follow=True))
            lines.sink(ice.io.Lines("shared", existing="append"))
            lines.filter(lambda line: line != "a").sink(ice.io.Lines("late"))
            return flow
        """,
    )
    shell.write("in", "a\n")
    run = shell.run("job.py", "--state", "state")
    run.until(lambda: shell.read("shared") == "a\n")
    shell.iceflow("snapshot", "job", "snapshot", "--state", "state").finish()
    with (shell.directory / "in").open("a") as file:
        file.write("b\n")
    run.until(lambda: (shell.read("shared"), shell.read("late")) == ("a\nb\n", "b\n"))
    run.kill_all()
    restore = ["job.py", "--state", "new", "--restore", "snapshot"]
    assert "`truncate -s 2 " in shell.run(*restore).refusal(1)
    os.truncate(shell.directory / "shared", 2)
    with (shell.directory / "in").open("a") as file:
        file.write("c\n")
    shell.run(*restore).until(lambda: (shell.read("shared"), shell.read("late")) == ("a\nb\nc\n", "b\nc\n"))


def test_a_worker_program_is_stopped_resumed_and_restored(shell):
    shell.write(
        "job.py",
        """
        import operator
        import iceflow as ice
        from taps import Tap

        @ice.program(name="job")
        def main(flow):
            base = flow.source(ice.io.Items(range(10)), instances=flow.workers).cache()
            flow.source(Tap("tap")).sink(ice.io.Lines("out"))
            base.reduce(operator.add).sink(ice.io.Lines("sum"))
        """,
    )
    shutil.copy(FLOWS / "taps.py", shell.directory)

    def start(limit, *arguments):
        set_tap(shell, limit)
        return shell.run("job.py", "--workers", 2, *arguments)

    run = start(3, "--state", "state")
    run.until(lambda: shell.read("out") == "0\n1\n2\n")
    shell.iceflow("snapshot", "job", "snapshot", "--state", "state").finish()
    shell.iceflow("stop", "job", "--state", "state").finish()
    run.finish()
    assert "resumes without --upgrade" in shell.iceflow("check", "job.py", "--state", "state").finish().out
    for limit, arguments in ((6, ["--state", "state"]), (4, ["--restore", "snapshot"])):
        (shell.directory / "sum").unlink(missing_ok=True)
        start(f"{limit}.", *arguments).finish()
        assert shell.read("out").split() == list(map(str, range(limit))) and shell.read("sum") == "45\n"


@pytest.mark.timeout(180 + 20 * KILLS)
def test_random_kills_in_a_stop_an_upgrade_a_snapshot_and_a_restore(shell):
    Kills(MetersInRun(shell)).carry_out()
