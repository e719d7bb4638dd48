"""Rates from two reports."""

import math

from pytest import approx

from iceflow.model.graph import InstanceId
from iceflow.monitor.analysis.rates import rates_between
from tests.monitor.reports import LIMIT, Scene

WORK = InstanceId("work", 1)


def chain():
    return Scene("read>work", "work>write", work=2).set("work/1", node="b", busy=0.5, blocked=0.2, cpu=0.4, rate=30)


def test_rates_and_shares_are_summed_for_actors_and_edges():
    scene = chain().stream("read", "work/1", rate=30, retries=2, round_trip=0.04, backlog=LIMIT // 2)
    rates = rates_between(scene.report(10), scene.report(14))
    work, actor, edge = rates.instances[WORK], rates.actors["work"], rates.edges[0]
    assert (work.records_in, work.busy, work.blocked, work.starved, work.cpu) == approx((30, 0.5, 0.2, 0.3, 0.4))
    assert (actor.records_in, actor.busy, actor.measured) == approx((130, 0.275, True))
    assert (edge.source, edge.target, edge.records, edge.bytes, edge.retries) == ("read", "work", 130, 1300, 2)
    assert (edge.backlog_bytes, edge.fill, edge.round_trip, edge.receive_window) == (505, 0.5, 0.04, 8192)
    assert edge.streams[0].delay == approx(500 / 30)


def test_a_rate_goes_by_the_clock_of_the_node_that_counted():
    scene = chain()
    before, after = scene.report(10), scene.report(14)
    after["nodes"]["b"]["clock"] += 4
    rates = rates_between(before, after)
    assert [instance.records_in for instance in rates.actors["work"].instances] == [15, 100]


def test_a_backlog_of_which_nothing_is_committed_lasts_for_ever():
    scene = chain().stream("read", "work/1", rate=0)
    assert rates_between(scene.report(10), scene.report(11)).edges[0].streams[0].delay == math.inf


def test_what_restarts_moves_comes_or_is_down_is_not_measured():
    before = chain().report(10)
    counted_afresh = chain().report(1)
    counted_afresh["nodes"]["b"]["clock"] = 14
    for earlier, later in [
        (before, chain().node("b", pid=8).report(14)),
        (before, counted_afresh),
        (before, chain().set("work/1", node="a").report(14)),
        (before, chain().node("b", alive=False).report(14)),
        (chain().node("b", alive=False).report(10), chain().report(14)),
        (Scene("read>write").report(10), chain().report(14)),
        (before, before),
    ]:
        rates = rates_between(earlier, later)
        assert not rates.instances[WORK].measured and not rates.actors["work"].measured
        assert rates.instances[WORK].records_in == rates.instances[WORK].busy == 0
        assert all(stream.records >= 0 for edge in rates.edges for stream in edge.streams)


def test_an_instance_that_has_gone_is_left_out():
    rates = rates_between(chain().report(10), Scene("read>work", "work>write").report(11))
    assert [str(instance) for instance in rates.instances] == ["read/1", "work/1", "write/1"]
