"""Random flows through random faults, and proof that the simulator notices when a rule is broken."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from iceflow.model.errors import IceFlowError
from iceflow.runtime.flow_control.backpressure import Backpressure
from iceflow.runtime.input_gate import InputGate
from iceflow.runtime.progress import notifications
from iceflow.runtime.progress.loops import LoopProgress
from iceflow.runtime.turn.runner import TurnRunner
from iceflow.store.batch import WriteBatch
from iceflow.stream.consuming.inlet import Inlet
from iceflow.stream.producing.log import AcknowledgedLog
from tests.sim.seeds import run_seed
from tests.sim.world import Violation


@pytest.mark.parametrize("seed", range(100))
def test_a_random_flow_keeps_the_invariants_through_faults_and_ends_with_the_right_result(seed):
    assert run_seed(seed).story[-1].endswith("done")


def test_seed_9_in_which_ndnd_would_not_send_a_node_an_interest_that_it_had_itself_asked_for():
    assert "ndnd" in run_seed(9).story[1]


def test_seed_27_in_which_a_loop_has_only_one_instance():
    assert run_seed(27).story[-1].endswith("done")


def test_a_seed_gives_the_same_run_in_any_process_whatever_its_hash_seed():
    script = "from tests.sim.seeds import run_seed; print([run_seed(seed).digest for seed in range(4, -1, -1)][::-1])"
    printed = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "12345"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert printed.stdout.strip() == str([run_seed(seed).digest for seed in range(5)])


def first_failure(words):
    """The first seed's failure that has these words in it."""
    for seed in range(150):
        try:
            run_seed(seed)
        except (Violation, IceFlowError) as failure:
            if words in str(failure):
                return seed, failure
    pytest.fail(f"no seed failed with {words!r}")


def test_publishing_before_committing_fails_and_the_failure_says_how_to_replay_it(monkeypatch):
    turn = TurnRunner.turn

    def commit_one_turn_late(runner, given):
        result = turn(runner, given)
        if result.commit is None:
            return result
        previous, runner.late = getattr(runner, "late", WriteBatch()), result.commit.writes
        return result._replace(commit=result.commit._replace(writes=previous))

    monkeypatch.setattr(TurnRunner, "turn", commit_one_turn_late)
    seed, failure = first_failure("seen before it was committed")
    assert failure.__notes__[-1].endswith(f"Seed {seed} failed. Replay it with: python -m tests.sim {seed}")


def test_deleting_before_the_acknowledgement_fails(monkeypatch):
    on_request = AcknowledgedLog.on_request

    def take_an_interest_for_an_acknowledgement(log, request):
        on_request(log, request)
        if log.backlog:
            log._delete(*log.backlog.remove_first())
            log._owner.on_change()

    monkeypatch.setattr(AcknowledgedLog, "on_request", take_an_interest_for_an_acknowledgement)
    monkeypatch.setattr(AcknowledgedLog, "_ask", lambda log: None)
    assert first_failure("deleted before its acknowledgement")


def test_acknowledging_before_committing_fails(monkeypatch):
    take = InputGate.take_manifests

    def acknowledge_on_taking(input_gate, allowance):
        deliveries = take(input_gate, allowance)
        for delivery in deliveries:
            input_gate._acknowledgements[delivery.producer, "window"].advance(delivery.number)
        return deliveries

    monkeypatch.setattr(InputGate, "take_manifests", acknowledge_on_taking)
    assert first_failure("/report/")


def test_notifying_without_waiting_fails(monkeypatch):
    monkeypatch.setattr(notifications, "is_due", lambda time, when, frontier: True)
    assert first_failure("early")


def test_not_counting_the_objects_in_flight_in_a_loop_fails(monkeypatch):
    monkeypatch.setattr(LoopProgress, "count_objects", lambda *counted: None)
    assert first_failure("early")


def test_computing_with_a_full_backlog_fails(monkeypatch):
    monkeypatch.setattr(Backpressure, "full", False)
    assert first_failure("while its backlog")


def test_fetching_beyond_the_receive_window_fails(monkeypatch):
    monkeypatch.setattr(Inlet, "receive_window", 2**40)
    assert first_failure("no room")
