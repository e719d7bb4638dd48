"""A state directory that meets other options or other input."""

import enum
import subprocess

import numpy as np
import pytest

import iceflow as ice
from iceflow.model.errors import ConfigError, FlowError


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def grouped(memory_bytes="1MiB", epoch=None, check=list):
    pairs = ice.Flow("groups").source(ice.io.Items([(1, 2), (1, 3)]), epoch, name="read")
    return pairs.keyed_gather(memory_bytes, name="group").map(check).collect(state="state")


@pytest.mark.parametrize("finished", [False, True])
def test_other_options_are_refused_by_step_and_name(finished):
    if finished:
        grouped()
    else:
        with pytest.raises(FlowError):
            grouped(check=int)
    with pytest.raises(ConfigError, match="`memory_bytes` of step 'group' is 2097152 here and 1048576 in the stored"):
        grouped("2MiB")
    with pytest.raises(ConfigError, match="`epoch` of step 'read'"):
        grouped(epoch=lambda pair: 0)
    assert grouped(2**20) == [[1, [2, 3]]]


def collected(source):
    return sorted(ice.Flow("again").source(source, name="read").collect(state="state"))


@pytest.mark.parametrize("make", [list, iter])
def test_a_finished_run_answers_only_for_the_same_items(make):
    assert collected(ice.io.Items(make([1, 2]))) == collected(ice.io.Items(make([1, 2]))) == [1, 2]
    with pytest.raises(ConfigError, match=r"items.* of 'read' has changed"):
        collected(ice.io.Items(make([1, 3])))


def test_a_finished_run_answers_only_for_the_same_files_read_in_the_same_way(tmp_path):
    (tmp_path / "a.txt").write_text("é\n")
    assert collected(ice.io.Lines("*.txt")) == ["é"]
    with pytest.raises(ConfigError, match=r"now has .*encoding="):
        collected(ice.io.Lines("*.txt", encoding="latin-1"))
    (tmp_path / "b.txt").write_text("b\n")
    with pytest.raises(ConfigError, match=r"\*\.txt of 'read' has changed"):
        collected(ice.io.Lines("*.txt"))
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).unlink()
    assert collected(ice.io.Lines("*.txt")) == ["é"]


def test_an_unfinished_run_refuses_a_change_to_input_that_it_has_read_to_the_end(tmp_path):
    def run(check):
        lines = ice.Flow("later").source(ice.io.Lines("in.txt"), name="read")
        return lines.gather().map(check).collect(state="state")

    (tmp_path / "in.txt").write_text("old\n")
    with pytest.raises(FlowError):
        run(int)
    (tmp_path / "in.txt").write_text("new\n")
    with pytest.raises(ConfigError, match=r"in\.txt of 'read' has changed"):
        run(list)


def test_a_finished_run_does_not_answer_for_a_new_pipe(shell):
    def run(text):
        process = shell.run("word-count", "--state", "state", params={"input": "-"}, stdin=subprocess.PIPE)
        process.popen.communicate(text)
        return process

    assert run(b"monday\n").finish().out == "monday\t1\n"
    assert "pipe" in run(b"tuesday\n").refusal(2)


@ice.program
def copy_twice(flow, weights=None):
    flow.source(ice.io.Lines("in.txt"), instances=flow.workers).sink(ice.io.Lines("between.txt"))
    flow.source(ice.io.Lines("between.txt")).sink(ice.io.Lines("out.txt"))


def test_a_finished_worker_program_answers_only_for_the_same_files_and_arguments(tmp_path):
    (tmp_path / "in.txt").write_text("old\n")
    weights = np.zeros(5000)
    for _ in range(2):
        assert copy_twice.run(2, "state", weights=weights)["done"]
    with pytest.raises(ConfigError, match="`weights`"):
        copy_twice.run(2, "state", weights=np.where(np.arange(5000) == 2500, 1.0, 0.0))
    (tmp_path / "in.txt").write_text("new\n")
    with pytest.raises(ConfigError, match=r"in\.txt of 'worker' has changed"):
        copy_twice.run(2, "state", weights=weights)


Names = enum.Enum("Names", {"PAIR": "pair"}, type=str)


def test_steps_whose_names_are_enums_or_numpy_strings_resume(tmp_path):
    mended = tmp_path / "mended"

    def pair(number):
        assert number < 30_000 or mended.exists()
        return "greatest", number

    def run():
        flow = ice.Flow("names")
        pairs = flow.source(ice.io.Items(range(50_000)), name=np.str_("read")).map(pair, name=Names.PAIR)
        return pairs.keyed_reduce(max).collect(state=tmp_path / "state")

    with pytest.raises(ice.FlowError):
        run()
    mended.touch()
    assert run() == [("greatest", 49_999)]
