"""Random flows through random faults, and proof that the simulator notices when a rule is broken."""

import os
import re
import subprocess
import sys
from itertools import count, islice
from pathlib import Path

import pytest
from msgspec.structs import replace

import iceflow as ice
from iceflow.model.errors import IceFlowError
from iceflow.net.channels.sender import ChannelSender
from iceflow.operators.connectors.source import SourceActor
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.committer import Committer
from iceflow.runtime.flow_control.backpressure import Backpressure
from iceflow.runtime.input_gate import InputGate
from iceflow.runtime.progress import notifications
from iceflow.runtime.progress.loops import LoopProgress
from iceflow.runtime.turn.runner import TurnRunner
from iceflow.runtime.turn_thread import TurnThread
from iceflow.store.batch import WriteBatch
from iceflow.stream.consuming.inlet import Inlet
from iceflow.stream.producing.backlog import AcknowledgedBacklog
from iceflow.stream.producing.feed import Feed
from tests.sim.flows.graphs import Plan
from tests.sim.flows.sources import Forgetful
from tests.sim.seeds import run_seed
from tests.sim.world import Collect, Violation, World


@pytest.mark.parametrize("seed", range(100))
def test_a_random_flow_keeps_the_invariants_through_faults_and_ends_with_the_right_result(seed):
    assert run_seed(seed).story[-1].endswith("done")


def test_seed_9_in_which_ndnd_would_not_send_a_node_an_interest_that_it_had_itself_asked_for():
    assert "ndnd" in run_seed(9).story[1]


def test_a_seed_in_which_a_loop_has_only_one_instance():
    def has_such_a_loop(seed):
        graph = Plan(seed).realise(seed)[0].compile().graph
        return any(sum(spec.instances for spec in graph.loop_members(actor)) == 1 for actor in graph.actors)

    assert run_seed(next(filter(has_such_a_loop, range(1000)))).story[-1].endswith("done")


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


def first_failure(words, flow=""):
    """The first seed's failure that has these words in it, among the seeds whose flow matches the pattern `flow`."""
    for seed in islice((seed for seed in count() if re.search(flow, Plan(seed).words)), 150):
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
        result.commit.writes = previous
        return result

    monkeypatch.setattr(TurnRunner, "turn", commit_one_turn_late)
    seed, failure = first_failure("seen before it was committed")
    assert failure.__notes__[-1].endswith(f"Seed {seed} failed. Replay it with: python -m tests.sim {seed}")


def test_releasing_before_the_flush_fails(monkeypatch):
    add = Committer.add

    def release_at_once(committer, commit):
        add(committer, commit)
        committer._on_durable(committer._added)

    monkeypatch.setattr(Committer, "add", release_at_once)
    assert first_failure("seen before it was committed") and first_failure("acknowledged before it was committed")


def test_releasing_what_was_written_after_the_flush_began_fails(monkeypatch):
    on_flushed = Committer._on_flushed
    monkeypatch.setattr(
        Committer, "_on_flushed", lambda committer, _, none: on_flushed(committer, committer._added, none)
    )
    assert first_failure("before it was committed")


def call_after_commit_at_once(monkeypatch, kind):
    take_turn = TurnThread.take_turn

    def without_waiting(thread, *given, **options):
        turn = take_turn(thread, *given, **options)
        if turn.commit is not None and not turn.commit.flushed:
            thread._runner.after_commit()
        return turn

    monkeypatch.setattr(kind, "awaits_commits", lambda actor: False)
    monkeypatch.setattr(TurnThread, "take_turn", without_waiting)


@pytest.mark.parametrize("kind", [SourceActor, Actor])
def test_acknowledging_a_source_early_fails_and_so_does_any_early_after_commit(monkeypatch, kind):
    call_after_commit_at_once(monkeypatch, kind)
    assert first_failure("told too soon")


def records_after_a_power_cut(seed):
    source, flow = Forgetful(range(40), batch=1), ice.Flow("queue")
    flow.source(source).sink(Collect(), name="out")
    world = World(flow, seed, nodes=1, flush_seconds=0.05, check=False)
    world.run_until(lambda: source.acknowledged >= 20)
    world.cut_power("n1")
    world.start("n1")
    return len(world.finish()["out"])


def test_acknowledging_a_source_early_loses_records_in_a_power_cut(monkeypatch):
    assert {records_after_a_power_cut(seed) for seed in range(4)} == {40}
    call_after_commit_at_once(monkeypatch, SourceActor)
    assert min(records_after_a_power_cut(seed) for seed in range(4)) < 40


def test_deleting_before_the_acknowledgement_fails(monkeypatch):
    take_entry = Feed.take_entry

    def delete_on_sending(feed):
        if taken := take_entry(feed):
            feed._exchange.network.clock.call_soon(lambda: feed._log.acknowledge(feed.remote, taken[0].number))
        return taken

    monkeypatch.setattr(Feed, "take_entry", delete_on_sending)
    assert first_failure("deleted before its acknowledgement")


@pytest.mark.parametrize("within_a_node", [False, True])
def test_acknowledging_before_committing_fails(monkeypatch, within_a_node):
    take = InputGate.take_manifests

    def acknowledge_on_taking(input_gate, *limits):
        deliveries = take(input_gate, *limits)
        for delivery in deliveries:
            grantor = input_gate._grantors[delivery.producer]
            if grantor.peer.is_local == within_a_node:
                grantor.acknowledge(delivery.number, delivery.chain, 2**30)
        input_gate._exchange.flush_soon()
        return deliveries

    monkeypatch.setattr(InputGate, "take_manifests", acknowledge_on_taking)
    assert first_failure("acknowledged before it was committed")


@pytest.mark.parametrize("within_a_node", [False, True])
def test_sending_beyond_the_credit_fails(monkeypatch, within_a_node):
    on_grant = Feed.on_grant

    def take_more(feed, grant):
        is_raised = grant.size_bytes and feed.is_local == within_a_node
        on_grant(feed, replace(grant, size_bytes=2**40) if is_raised else grant)

    monkeypatch.setattr(Feed, "on_grant", take_more)
    assert first_failure("sent beyond the credit")


def test_answering_a_duplicate_of_a_slot_fails(monkeypatch):
    on_slot = ChannelSender.on_slot

    def forget_slots(sender, request, slot):
        sender._seen.clear()
        on_slot(sender, request, slot)

    monkeypatch.setattr(ChannelSender, "on_slot", forget_slots)
    assert first_failure("two contents")


def test_notifying_without_waiting_fails(monkeypatch):
    monkeypatch.setattr(notifications, "is_due", lambda time, when, frontier: True)
    assert first_failure("early")


def test_not_counting_the_objects_in_flight_in_a_loop_fails(monkeypatch):
    monkeypatch.setattr(LoopProgress, "count_objects", lambda *counted: None)
    assert first_failure("early")


def test_computing_with_a_full_backlog_fails(monkeypatch):
    monkeypatch.setattr(Backpressure, "is_full", lambda backpressure, now: False)
    assert first_failure("while its backlog")


def test_not_counting_unreleased_commits_in_the_backlog_fails(monkeypatch):
    monkeypatch.setattr(AcknowledgedBacklog, "full", property(lambda log: log.size_bytes >= log.limit_bytes))
    assert first_failure("while its backlog")


def test_fetching_beyond_the_receive_window_fails(monkeypatch):
    monkeypatch.setattr(Inlet, "receive_window", property(lambda _: 2**40, lambda *_: None), raising=False)
    assert first_failure("no room", flow=r"'buffer_bytes': 1(500)?, 'prefetch': False")
