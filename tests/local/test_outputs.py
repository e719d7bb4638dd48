"""Outputs with real processes: kills, locks, pipes and runs that follow each other."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

import iceflow as ice
from tests.support.runs import wait_until

# The worker dies between a write and its commit, three times, after it has left a process of its own behind.
DYING = """
    import os, signal, sys, time
    import iceflow as ice
    from iceflow.io.files.writing.sink import FileSink

    flush = FileSink.flush

    def flush_and_die(sink):
        wrote = bool(sink._waiting)
        position = flush(sink)
        if wrote and (deaths := len(os.listdir("deaths"))) < 3:
            open(f"deaths/{deaths}", "w").close()
            if os.fork() == 0:
                while len(os.listdir("deaths")) < 4:
                    time.sleep(0.05)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        return position

    FileSink.flush = flush_and_die
    os.mkdir("deaths")
    flow = ice.Flow("dying")
    flow.source(ice.io.Items(range(5000))).map(lambda n: {"n": n}).sink(ice.io.Csv(%s))
    try:
        flow.run()
    finally:
        for n in range(4):
            open(f"deaths/{n}", "w").close()
"""
ROWS = ["n", *map(str, range(5000))]


def test_a_killed_worker_gets_its_file_back_and_appends_each_row_once(shell):
    shell.write("out.csv", "n\nold")
    run = shell.python(DYING % '"out.csv", existing="append"').finish()
    assert run.err.count("starting it again") == 3
    assert shell.read("out.csv").splitlines() == ["n", "old", *ROWS[1:]]


@pytest.mark.parametrize("mode", ["w", "a"], ids=[">", ">>"])
def test_standard_output_that_is_a_file_gets_each_row_once_among_the_warnings(shell, mode):
    with (shell.directory / "out.csv").open(mode) as file:
        print("before", file=file, flush=True)
        shell.python(DYING % '"-"', stdout=file, stderr=subprocess.STDOUT).finish()
    lines = shell.read("out.csv").splitlines()
    assert [line for line in lines if "starting it again" not in line] == ["before", *ROWS]
    assert len(lines) == len(ROWS) + 4


FOLLOWING = """
    import iceflow as ice

    def build():
        flow = ice.Flow("archive")
        flow.source(ice.io.Lines("in.log", follow=True)).sink(ice.io.Lines("out.log"))
        return flow
"""


def test_an_archive_is_kept_from_other_runs_and_its_own_run_resumes(shell):
    shell.write("job.py", FOLLOWING)
    shell.write("in.log", "one\n")
    first = shell.run("job.py", "--state", "state")
    first.until(lambda: shell.read("out.log") == "one\n")
    second = shell.run("word-count", params={"input": "in.log", "output": "out.log"})
    assert "another run is writing out.log" in second.refusal(2)
    first.popen.send_signal(signal.SIGTERM)
    wait_until(lambda: not first.group())
    assert 'existing="append"' in shell.run("job.py", "--state", "other").refusal(2)
    with (shell.directory / "in.log").open("a") as file:
        file.write("two\n")
    shell.run("job.py", "--state", "state").until(lambda: shell.read("out.log") == "one\ntwo\n")


def test_a_config_can_say_what_to_do_with_an_existing_file(shell):
    shell.write("in.txt", "new\n")
    shell.write("out.txt", "old\n")
    shell.write(
        "copy.yaml",
        """
        actors:
          read: {run: "iceflow.io:Lines", with: {path: in.txt}}
          write: {run: "iceflow.io:Lines", from: read, with: {path: out.txt, existing: append}}
        """,
    )
    shell.run("copy.yaml").finish()
    assert shell.read("out.txt") == "old\nnew\n"


class Publishing(ice.io.Sink):
    """Its `close` is what makes the result, and fails while there is nowhere to put that."""

    def __init__(self, path):
        self.path = path

    def open(self, context, position):
        self.records = position or []

    def write(self, records, tag):
        self.records = self.records + records

    def flush(self):
        return self.records

    def close(self):
        self.path.write_text(repr(self.records))


def test_a_run_whose_sink_failed_to_close_is_not_done_until_it_has_closed(tmp_path):
    flow, result = ice.Flow("publish"), tmp_path / "results" / "all.txt"
    flow.source(ice.io.Items([1, 2, 3])).sink(Publishing(result))
    for _ in range(2):
        with pytest.raises(ice.FlowError, match="FileNotFoundError"):
            flow.run(state=tmp_path / "state")
    result.parent.mkdir()
    assert flow.run(state=tmp_path / "state")["done"]
    assert result.read_text() == "[1, 2, 3]"


def test_a_later_collect_does_not_write_a_finished_sink_again(tmp_path):
    numbers = ice.Flow("twice").source(ice.io.Items([1, 2]))
    numbers.sink(ice.io.Lines(tmp_path / "first", existing="append"))
    assert numbers.collect(state=tmp_path / "state") == numbers.collect(state=tmp_path / "state") == [1, 2]
    numbers.sink(ice.io.Lines(tmp_path / "second", existing="append"))
    assert numbers.collect() == [1, 2]
    assert (tmp_path / "first").read_text() == (tmp_path / "second").read_text() == "1\n2\n"


@pytest.fixture
def pipe():
    reader, writer = os.pipe()
    os.write(writer, b"a\nb\n")
    os.close(writer)
    yield f"/dev/fd/{reader}"
    os.close(reader)


def test_a_pipe_that_a_run_has_read_is_refused_to_the_next(pipe, tmp_path):
    lines = ice.Flow("spent").source(ice.io.Lines(pipe))
    lines.sink(ice.io.Lines(tmp_path / "out"))
    assert lines.collect() == ["a", "b"]
    for again in (lines.collect, lines.flow.run):
        with pytest.raises(ice.ConfigError, match=r"has already read; call \.cache\(\)"):
            again()
    assert Path(tmp_path, "out").read_text() == "a\nb\n"


def test_a_pipe_that_an_action_has_read_is_refused_to_the_next(pipe):
    @ice.program
    def main(flow):
        lines = flow.source(ice.io.Lines(pipe))
        assert lines.collect() == ["a", "b"]
        lines.collect()

    with pytest.raises(ice.ConfigError, match=r"has already read; call \.cache\(\)"):
        main.run()


def test_a_worker_program_in_a_new_interpreter_reads_a_descriptor_of_the_script(pipe):
    polars = pytest.importorskip("polars", reason="its threads make workers start as new interpreters")
    polars.DataFrame({"a": [1, 2]}).group_by("a").len()

    @ice.program
    def main(flow):
        assert polars.Series(flow.source(ice.io.Lines(pipe)).collect()).to_list() == ["a", "b"]

    assert main.run()["done"]


def test_two_sources_are_refused_one_pipe(pipe, tmp_path):
    flow = ice.Flow("shared")
    flow.source(ice.io.Lines(pipe)).sink(ice.io.Lines(tmp_path / "one"))
    flow.source(ice.io.Jsonl(pipe)).sink(ice.io.Lines(tmp_path / "other"))
    with pytest.raises(ice.GraphError, match=r"would both read .* one source"):
        flow.run()


def test_a_cached_pipe_can_be_collected_again(pipe):
    lines = ice.Flow("kept").source(ice.io.Lines(pipe)).cache()
    assert lines.collect() == ["a", "b"]
    assert lines.map(str.upper).collect() == ["A", "B"]


def test_a_descriptor_of_a_file_can_be_collected_again(tmp_path):
    (tmp_path / "in").write_text("a\n")
    with (tmp_path / "in").open() as file:
        lines = ice.Flow("again").source(ice.io.Lines(f"/dev/fd/{file.fileno()}"))
        assert lines.collect() == lines.collect() == ["a"]


def test_a_pipe_that_is_read_as_items_is_refused_to_the_next_run(pipe):
    with open(pipe) as file:
        items = ice.Flow("once").source(ice.io.Items(file))
        assert items.collect() == ["a\n", "b\n"]
        with pytest.raises(ice.ConfigError, match="has already read"):
            items.collect()
