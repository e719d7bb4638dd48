"""Copies, their lag and takeovers, in `status`, `top`, the problems and the metrics."""

import math
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from iceflow.cli.commands.watching import _status_text
from iceflow.monitor.health import log_losses, problem_line, problems_of
from iceflow.monitor.http.prometheus import metrics_of
from iceflow.monitor.page.document import page_of
from iceflow.monitor.terminal.frame import frame_of
from iceflow.monitor.text import cells
from tests.monitor.reports import Scene, backup, takeover


def copied():
    """`read` has one copy. `work` is to have three, and its second instance is still being given the last."""
    scene = Scene("read>work", work=2).node("b").node("c").node("d")
    scene.replicas, scene.voters = {"work": 3}, ["a", "b", "c"]
    scene.set("work/1", backups=[backup("b", 0.002), backup("c", 0.25)])
    return scene.set("work/2", backups=[backup("b"), backup("d", 9.0, current=False)])


def status(snapshot):
    return _status_text(snapshot._replace(report={"settings": {}} | snapshot.report))


def top(snapshot, columns=None):
    return "\n".join(line.text for part in frame_of(snapshot, columns) for line in part)


def table(text, heading):
    """The rows of the table that starts with `heading`, each with its cells by title."""
    (found,) = (part for part in text.split("\n\n") if part.startswith(heading))
    titles, *rows = (re.split(" {2,}", line.strip()) for line in found.splitlines())
    return [dict(zip(titles, row, strict=True)) for row in rows]


def copies(text):
    return [(row["copies"], row["lag"], row["backups"]) for row in table(text, "instance")]


def metric(snapshot, name, *labels):
    samples = (s for family in text_string_to_metric_families(metrics_of(snapshot).decode()) for s in family.samples)
    return {tuple(s.labels[label] for label in labels): s.value for s in samples if s.name == f"iceflow_{name}"}


def problems(scene):
    return [problem_line(problem) for problem in problems_of(scene.report(1.0), {}, {})]


@pytest.mark.parametrize("view", [status, top, lambda s: page_of(s).decode(), lambda s: metrics_of(s).decode()])
def test_a_run_with_one_copy_and_no_takeover_shows_nothing_of_those(view):
    scene = Scene("read>work").node("b").set("work", backups=[backup("b", current=False)])  # as in a drain
    scene.voters = ["a"]
    assert not re.search(
        r"copies|backup|\blag|vote|taken over|takeover|replicas", view(scene.snapshot()), re.IGNORECASE
    )


@pytest.mark.parametrize("view", [status, top])
def test_each_instance_has_its_copies_and_the_lag_of_its_slowest_current_backup(view):
    text = view(copied().snapshot())
    assert copies(text) == [("1/1", "-", "-"), ("3/3", "250 ms", "b, c"), ("2/3", "0", "b, d (copying)")]
    assert [row["votes"] for row in table(text, "node")] == ["yes", "yes", "yes", "no"]


@pytest.mark.parametrize("view", [status, top])
def test_a_copy_on_a_node_that_is_down_does_not_count_until_the_flow_is_done(view):
    scene = copied().node("c", alive=False)
    assert copies(view(scene.snapshot()))[1] == ("2/3", "250 ms", "b, c (down)")
    assert copies(view(scene.set("read", done=True).set("work", done=True).snapshot()))[1][0] == "3/3"


def test_the_lag_is_unknown_while_the_owner_is_down():
    unknown = dict.fromkeys(("lag_commits", "lag_bytes", "lag_seconds"))
    snapshot = copied().set("work/1", node="d", backups=[backup("b") | unknown]).node("d", alive=False).snapshot()
    assert copies(status(snapshot))[1] == ("1/3", "-", "b")
    assert ("1", "b") not in metric(snapshot, "backup_lag_seconds", "number", "backup")


@pytest.mark.parametrize("view", [status, top])
def test_takeovers_are_listed_with_the_latest_first_also_in_a_run_with_one_copy(view):
    scene = Scene("read>work")
    scene.takeovers = [
        takeover("x", {"work/1": "y", "read/1": "y"}, at=math.inf),
        takeover("y", {"work/1": "b", "read/1": "a"}, {"read/1": "its position"}),
    ]
    assert [tuple(row.values()) for row in table(view(scene.snapshot()), "taken over")] == [
        ("read/1", "y", "a", "2001-09-09 01:46:40 UTC", "replace, with a loss"),
        ("work/1", "y", "b", "2001-09-09 01:46:40 UTC", "replace"),
        ("work/1 and read/1", "x", "y", "-", "failover"),
    ]


def test_the_names_of_backups_and_lost_nodes_steer_no_terminal():
    scene = copied().set("work", backups=[backup("\x1b[2J" + "語" * 40)])
    scene.takeovers = [takeover("\x1b]0;title\x07", {"\r\n/1": "\x9b2J"})]
    assert all(line.isprintable() for line in status(scene.snapshot()).split("\n"))
    assert all(line.isprintable() and cells(line) <= 80 for line in top(scene.snapshot(), 80).split("\n"))


def test_a_terminal_of_80_columns_keeps_the_copies_and_their_lag():
    assert {"copies", "lag"} <= table(top(copied().snapshot(), 80), "instance")[0].keys()


def test_the_metrics_have_the_copies_each_backup_and_each_lost_nodes_last_takeover():
    scene = copied()
    scene.takeovers = [takeover("x", {"work/1": "a"}, at=5.0), takeover("x", {"work/2": "a"}, at=7.0)]
    snapshot = scene.snapshot()
    assert metric(snapshot, "replicas", "actor") == {("read",): 1, ("work",): 3}
    assert metric(snapshot, "copies", "actor", "number") == {("read", "1"): 1, ("work", "1"): 3, ("work", "2"): 2}
    assert metric(snapshot, "node_voter", "node") == {("a",): 1, ("b",): 1, ("c",): 1, ("d",): 0}
    assert metric(snapshot, "backup_current", "number", "backup")["2", "d"] == 0
    lags = (metric(snapshot, f"backup_lag_{unit}", "number", "backup") for unit in ("commits", "bytes", "seconds"))
    assert [lag["1", "c"] for lag in lags] == [3, 2250, 0.25]
    assert metric(snapshot, "last_takeover_timestamp_seconds", "node") == {("x",): 7}


def test_too_few_copies_are_a_problem_with_its_cause():
    scene, start = copied(), "under-replicated: step 'work': only"
    assert problems(scene) == [f"{start} 2 of 3 copies of work/2: another is being made"]
    scene.set("work/2", backups=[backup("b")])
    assert problems(scene) == [
        f"{start} 2 of 3 copies of work/2: no other node that is up can keep one; start one with --spare"
    ]
    scene.node("b", alive=False)
    assert problems(scene) == [f"{start} 1 of 3 copies of work/1 and work/2: node b has one, and does not answer"]


def test_an_accepted_loss_is_a_problem_and_is_logged_at_the_end(caplog):
    scene = Scene("read>work")
    scene.takeovers = [takeover("x", {"work/1": "a"}, {"work/1": "its state"})]
    assert problems(scene) == [
        "state-lost: step 'work' on node x: work/1 went on with a loss that an admin accepted: its state"
    ]
    log_losses({"problems": problems_of(scene.report(1.0), {}, {})})
    assert "accepted: its state" in caplog.text


def test_a_node_that_only_keeps_backups_is_blamed_while_it_is_down():
    diagnosis = copied().node("c", alive=False).snapshot().diagnosis
    assert (diagnosis.cause, diagnosis.nodes) == ("down", ("c",))
    assert diagnosis.sentence == "Node c is down or out of reach, so the flow waits for a backup of work/1."
    assert copied().node("d", alive=False).snapshot().diagnosis.cause == "none"  # its copy is not awaited yet
