"""State that 0.1.0 left killed resumes exactly. Each test first shows that its fixture holds what it is meant to."""

import json
import sys

import pytest

from iceflow.config.target import load_target
from iceflow.migration import program_to_resume
from iceflow.runtime.rescale.state import Phase
from tests.apps.references import check_pagerank
from tests.migration.stored import (
    RANKED_EDGES,
    RANKING,
    checkpoints,
    count,
    nodes_with,
    records_sent_in_action,
    rescale_phases,
    unpack,
)


def resume(shell, expected):
    """Return the report, after checking that the results are exact and that what was written before is still there."""
    before = shell.read("results.tsv")
    shell.run("job.py", "--workers", 2, "--state", "state", "--report", "report.json").finish()
    results = shell.read("results.tsv")
    assert sorted(results.splitlines()) == sorted(expected)
    assert results.startswith(before) and results != before
    return json.loads(shell.read("report.json"))


def test_open_windows_a_loop_and_records_under_way_resume_exactly(shell, tmp_path):
    jobs = unpack("under_way", tmp_path)
    last_window = jobs["HELD_AT"] // jobs["WINDOW"] * jobs["WINDOW"]
    assert all(checkpoint["frontier"] == 5 for checkpoint in checkpoints(tmp_path, "windows"))  # they have all input
    assert count(tmp_path, "windows", "records_out") == 7 * last_window // jobs["WINDOW"]  # the last one is open
    unfinished_rounds = {loops for (_, (_, loops)), _ in checkpoints(tmp_path, "round")[0]["loop"][0]}
    assert {(0,), (2,), (3,)} <= unfinished_rounds
    assert count(tmp_path, "totals", "records_in") < count(tmp_path, "read", "records_out") == jobs["HELD_AT"]

    resume(shell, jobs["expected_under_way"]())


def test_a_rescale_under_way_is_completed(shell, tmp_path):
    jobs = unpack("rescaling", tmp_path)
    assert rescale_phases(tmp_path, "totals") == [Phase.STEADY, Phase.STEADY, Phase.TAKING]
    assert [checkpoint["shape"][1] > 0 for checkpoint in checkpoints(tmp_path, "totals")] == [False, True, False]

    report = resume(shell, jobs["expected_rescaling"]())
    assert len(report["actors"]["totals"]["instances"]) == 3


def test_a_drain_under_way_is_completed(shell, tmp_path):
    jobs = unpack("draining", tmp_path)
    assert "worker-1" in nodes_with(tmp_path, "totals") and nodes_with(tmp_path, "read") == ["worker-2"]

    report = resume(shell, jobs["expected_rescaling"]())
    assert len({row["node"] for actor in report["actors"].values() for row in actor["instances"]}) == 1


def test_a_worker_program_resumes_in_the_middle_of_an_action(shell, tmp_path):
    jobs = unpack("program", tmp_path)
    assert jobs["HELD_AT"] in records_sent_in_action(tmp_path)

    resume(shell, jobs["expected_program"]())


@pytest.mark.parametrize("fixture", ["windows", "windows_program"])
def test_open_windows_of_every_kind_resume_exactly(shell, tmp_path, fixture):
    jobs = unpack(fixture, tmp_path)
    assert "sliding sum" in shell.read("results.tsv") and "session" not in shell.read("results.tsv")

    resume(shell, jobs["expected_windows"]())


def test_windows_that_were_moving_between_instances_resume_exactly(shell, tmp_path):
    jobs = unpack("moving_windows", tmp_path)
    assert [checkpoint["shape"][1] > 0 for checkpoint in checkpoints(tmp_path, "lists")] == [False, True]
    assert rescale_phases(tmp_path, "lists")[0] < Phase.TAKING  # the second has given, and the first has taken nothing

    resume(shell, jobs["expected_moving_windows"]())


def test_a_worker_program_keeps_both_old_forms_of_all_reduce(shell, tmp_path):
    jobs = unpack("reducing_program", tmp_path)
    assert len(records_sent_in_action(tmp_path)) > 1

    resume(shell, jobs["expected_reducing"]())


def test_a_script_keeps_both_old_forms_of_all_reduce(shell, tmp_path):
    jobs = unpack("reducing_script", tmp_path)
    assert [checkpoint["records_in"] for checkpoint in checkpoints(tmp_path, "largest")] == [1, 1]  # of two each

    for _ in ("resumes", "finds the converted run finished"):
        shell.start(sys.executable, "job.py").finish()
        assert sorted(shell.read("results.tsv").splitlines()) == sorted(jobs["expected_reducing"]())


def test_pagerank_keeps_its_old_graph_until_the_run_ends(shell, tmp_path):
    unpack("pagerank", tmp_path)
    assert 0 < count(tmp_path, "rank", "records_out") < 13 * 39

    for other in ("-pinstances=3", "-ptolerance=0.1"):
        refusal = shell.run("pagerank", *RANKING, other, "--workers", 2, "--state", "state").refusal(2)
        assert f"parameter {other[2:].replace('=', ' is ')} here and absent in the stored state. " in refusal
    for _ in ("resumes", "finds the converted run finished"):
        shell.run("pagerank", *RANKING, "--workers", 2, "--state", "state").finish()
        check_pagerank(shell.read("results.tsv"), RANKED_EDGES, 40, 0.99)


def test_a_node_of_such_a_run_is_given_the_old_graph_and_a_new_node_is_not(tmp_path):
    unpack("pagerank", tmp_path)
    program = load_target("pagerank", dict(flag[2:].split("=") for flag in RANKING)).program
    assert "links" in program_to_resume(tmp_path / "state/nodes/worker-1", program).actors
    assert program_to_resume(tmp_path, program) is program


def test_collections_resume_exactly_and_remove_what_they_added_before(shell, tmp_path):
    jobs = unpack("collections", tmp_path)
    assert 130 <= count(tmp_path, "distinct", "records_in") < count(tmp_path, "count", "records_in")
    assert "components ((64, 17), 1)" in shell.read("results.tsv")

    resume(shell, jobs["expected_collections"]())
