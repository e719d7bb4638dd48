"""Live settings on several nodes, in simulation."""

import logging
from random import Random

import pytest
from msgspec.structs import replace

import iceflow as ice
from iceflow.cluster.access import Outsider
from iceflow.cluster.flowgraph.document import Offer
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.inquiries import Inquiry
from iceflow.cluster.settings.assignments import decode_entry, encode_entry, sign_assignment
from iceflow.cluster.settings.changing import SettingsChange
from iceflow.cluster.settings.messages import ASSIGN, NewValues
from iceflow.cluster.settings.values import export_settings, seed_settings
from iceflow.net.security.trust import KeyedTrust
from iceflow.stream.protocol.names import RunNames
from tests.sim.faults import Faults
from tests.sim.world import Collect, Listed, World, draw_setting

NODES = {"a": ["read", "out"], "b": ["scale/1"], "c": ["scale/2"]}


def scaling(source, **defaults):
    """Each number becomes itself and the values of the settings that its step saw."""
    flow = ice.Flow("scaling")
    settings = [flow.setting(*item) for item in defaults.items()]
    scaled = flow.source(source, name="read").map(
        lambda n: (n, *(s.value for s in settings)), name="scale", instances=2
    )
    scaled.sink(Collect(), name="out")
    return flow


def running(seed=0, *, nodes=NODES, defaults=None, **options):
    source = Listed([], endless=True, batch=1)
    world = World(scaling(source, **defaults or {"factor": 1, "label": "old"}), seed, nodes=nodes, **options)
    world.source = source
    if options.get("start", True):
        seen(world)
    return world


def seen(world, records=6):
    """Send records through both instances, and return the values that they met."""
    first = len(world.source.records)
    world.source.append(*range(first, first + records))
    world.run_until(lambda: len(world.results["out"]) == first + records)
    return {record[1:] for _, record in world.results["out"] if record[0] >= first}


def in_force(world, name="factor"):
    return {node: host.process.setting_values.get(name) for node, host in world.hosts.items() if host.up}


def outsider(world, name, **options):
    endpoint = world.net.endpoint(world.net.forwarders[0])
    trust = KeyedTrust(world.anchor.issue(name, now=world.clock.wall(), **options), endpoint)
    return Outsider(endpoint, trust, world.names)


def set_by(world, access, admin, **texts):
    outcome = []
    SettingsChange(access, admin, world.certificates, texts, outcome.append)
    return world.outcome_of(outcome)


@pytest.mark.parametrize("options", [{}, {"keys": True, "enrolled": False, "forwarders": ["nfd", "ndnd"]}])
def test_every_node_uses_a_value_once_set_has_returned(options):
    world = running(**options)
    assert seen(world) == {(1, "old")}
    assert world.outcome_of(world.set(factor="007", label="007")) == ({"factor": 7, "label": "007"}, [], [])
    assert in_force(world) == dict.fromkeys(NODES, 7)
    assert seen(world) == {(7, "007")}
    assert world.hosts["b"].node.report()["settings"] == {"factor": 7, "label": "007"}


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ({"label": "new", "factor": "2.5"}, "setting 'factor': the value must be a whole number, not '2.5'"),
        ({"label": "new", "facter": "2"}, "the flow has no setting 'facter'; did you mean 'factor'?"),
    ],
)
def test_one_bad_value_changes_nothing(texts, message):
    world = running()
    refusal = world.outcome_of(world.set(**texts))
    assert (type(refusal), str(refusal)) == (ice.ConfigError, message)
    assert seen(world) == {(1, "old")}


def test_the_longest_value_fits_and_a_longer_one_is_refused_by_name():
    world = running(keys=True)
    world.outcome_of(world.set(label="x" * 2980))
    assert seen(world) == {(1, "x" * 2980)}
    with pytest.raises(ice.ConfigError, match="at most 3,000; set 'label' by itself"):
        world.set(factor="2", label="x" * 3000)


@pytest.mark.parametrize("keys", [False, True])
@pytest.mark.parametrize("others_down", [[], ["c"]])
def test_a_node_that_was_down_processes_its_backlog_with_the_new_value(keys, others_down):
    world = running(nodes={"a": ["read", "out"], "b": ["scale"], "c": []}, keys=keys)
    world.crash("b")
    assert world.outcome_of(world.set(factor="2")).unconfirmed == ["b"]
    world.source.append(6)
    world.run(0.5)
    for name in others_down:
        world.crash(name)
    world.start("b")
    world.run_until(lambda: world.hosts["b"].node.instances)
    assert in_force(world)["b"] == 2
    world.run_until(lambda: len(world.results["out"]) == 7)
    assert world.results["out"][-1][1] == (6, 2, "old")


def test_a_node_that_restarts_alone_uses_what_it_has_stored():
    world = running(nodes={"a": ["read", "scale", "out"], "b": []})
    world.outcome_of(world.set(factor="2"))
    world.cut_power("a")
    world.crash("b")
    world.start("a")
    assert seen(world) == {(2, "old")}


def test_a_node_that_joins_later_starts_with_the_current_value():
    world = running(keys=True, enrolled=False)
    world.outcome_of(world.set(factor="2"))
    world.add("late", Offer(spare=True))
    world.start("late")
    world.run_until(lambda: world.hosts["late"].node.membership)
    assert in_force(world)["late"] == 2


def test_a_node_that_was_cut_off_gets_the_value_from_the_flowgraph_which_keeps_one_copy():
    world = running(keys=True)
    world.net.face(world.hosts["c"].endpoint).disconnect(5)
    assert world.outcome_of(world.set(factor="2")).unconfirmed == ["c"]
    assert in_force(world) == {"a": 2, "b": 2, "c": 1}
    world.run(6)
    assert seen(world) == {(2, "old")}
    entries = world.hosts["a"].node.membership.flowgraph.settings.values()
    assert sum(len(decode_entry(entry)) for entry in entries) == 1


def test_values_that_were_set_on_different_sides_of_a_partition_are_merged_by_name():
    world = running()
    for up, texts in (("a", {"factor": "2", "label": "first"}), ("b", {"label": "second"})):
        for name in NODES:
            (world.start if name == up else world.crash)(name)
        world.outcome_of(world.set(**texts))
    world.start("a")
    world.start("c")
    world.run(5)
    assert seen(world) == {(2, "second")}


def test_an_admin_whose_clock_is_behind_still_has_the_last_word():
    world = running()
    world.admin_access().endpoint.clock.skew = 200
    world.outcome_of(world.set(factor="2"))
    world.admin.clock.skew = -200
    world.outcome_of(world.set(factor="3"))
    assert seen(world) == {(3, "old")}


def test_admins_who_set_at_once_leave_all_nodes_with_the_same_value():
    world = running()
    outcomes = [world.set(factor=str(n)) for n in (2, 3, 4)]
    world.run_until(lambda: all(outcomes))
    assert len(values := seen(world)) == 1 and values < {(2, "old"), (3, "old"), (4, "old")}


def test_an_old_assignment_that_is_handed_over_again_changes_nothing():
    world = running(keys=True)
    world.outcome_of(world.set(factor="2"))
    (old,) = world.hosts["a"].node.live_settings.assignments
    world.outcome_of(world.set(factor="3"))
    answers = []
    Inquiry(world.admin_access(), "admin", ASSIGN, NewValues(old), world.certificates, answers.append, patience=1)
    assert [bool(answer.outranked_by) for answer in world.outcome_of(answers).values()] == [True] * 3
    assert seen(world) == {(3, "old")}


def test_only_an_admin_of_this_run_can_set_a_value():
    world = running(keys=True)
    assert "only an admin key" in str(set_by(world, outsider(world, "user"), "user", factor="2"))
    membership, values = world.hosts["b"].node.membership, {"factor": ("9", "int")}
    by_a_node = sign_assignment(membership.network, "b", 2**60, values)
    for_another_run = sign_assignment(
        world.admin_access()._replace(names=RunNames(world.app, 7)), "admin", 2**60, values
    )
    membership.plans.replica.write("settings/0", encode_entry([by_a_node, for_another_run, b"junk"]))
    world.run(3)
    assert "0" in world.hosts["c"].node.membership.flowgraph.settings
    assert seen(world) == {(1, "old")}


@pytest.mark.parametrize("fate", ["expired", "revoked"])
def test_a_value_outlasts_the_key_that_set_it(fate):
    world = running(keys=True)
    world.crash("c")
    access = outsider(world, "ada", admin=True, **({"valid_for": 10} if fate == "expired" else {}))
    assert set_by(world, access, "ada", factor="2").shown == {"factor": 2}
    if fate == "revoked":
        world.outcome_of(world.revoke("ada"))
    world.run(11)
    assert "no node answered" in str(set_by(world, access, "ada", factor="3"))
    world.start("c")
    assert seen(world) == {(2, "old")}


def test_no_packet_shows_a_value_and_a_secret_is_masked_where_it_is_shown(caplog):
    caplog.set_level(logging.INFO, "iceflow")
    world, frames = running(keys=True, defaults={"label": "old", "password": ""}), []
    world.admin_access()
    for link in world.net.links:
        link.set(hook=lambda frame, sender: frames.append(bytes(frame)) or frame)
    changed = world.outcome_of(world.set(label="a-readable-label", password="tr0ub4dor&3"))
    world.restart("b")
    assert seen(world) == {("a-readable-label", "tr0ub4dor&3")}
    assert any(b"inquiry" in frame for frame in frames)
    assert not [frame for frame in frames if b"readable" in frame or b"tr0ub4dor" in frame]
    assert (
        changed.shown
        == world.hosts["a"].node.report()["settings"]
        == {"label": "a-readable-label", "password": "<hidden>"}
    )
    assert "a-readable-label" in caplog.text and "tr0ub4dor" not in caplog.text


def test_settings_are_no_part_of_the_graph_and_a_value_that_no_longer_fits_is_ignored(caplog):
    world = running(defaults={"factor": 1, "label": "old", "kept": 1})
    world.outcome_of(world.set(factor="2", label="new", kept="5"))
    changed = scaling(world.source, factor=0.5, kept=1, added=True).compile()
    for name, host in world.hosts.items():
        host.program = replace(host.program, settings=changed.settings)
        world.restart(name, 0.1)
        world.run(1)
        if name == "a":
            assert "on node 'a', the flow has no setting 'label'" in str(world.outcome_of(world.set(label="x")))
            assert "float on node 'a' and int on node 'c'" in str(world.outcome_of(world.set(factor="3")))
    assert changed.graph == world.graph
    assert [host.process.setting_values for host in world.hosts.values()] == [
        {"factor": 0.5, "kept": 5, "added": True}
    ] * 3
    assert "'factor': its type was int, and is now float" in caplog.text
    assert "'label': the flow has no setting 'label'" in caplog.text


def test_exported_values_seed_the_first_node_of_another_run():
    old = running()
    old.outcome_of(old.set(factor="2"))
    old.crash("c")
    old.outcome_of(old.set(factor="3"))
    exported = export_settings(NodeIdentity.load(host.store) for host in old.hosts.values())
    assert exported == {"factor": ("3", "int")}
    world = running(1, enrolled=False, keys=True, start=False)
    identity = NodeIdentity.new(world.app, "a", world.graph, world.random)
    seed_settings(identity, exported)
    identity.commit(world.hosts["a"].store)
    for name in NODES:
        world.start(name)
    assert seen(world) == {(3, "old")}
    world.outcome_of(world.set(factor="4"))
    assert seen(world) == {(4, "old")}


@pytest.mark.parametrize("seed", range(6))
def test_through_faults_no_node_goes_back_and_all_end_with_the_last_value(seed):
    random = Random(seed)
    world = running(seed, **draw_setting(random) | {"commit_seconds": random.choice([0, 0.002])})
    faults, confirmed = Faults(world), {}
    for factor in range(2, 7):
        world.source.append(*range(count := len(world.source.records), count + 4))
        outcome = world.outcome_of(world.set(factor=str(factor)))
        if not isinstance(outcome, ice.IceFlowError):
            confirmed |= dict.fromkeys(NODES.keys() - set(outcome.unconfirmed), factor)
        assert all(value >= confirmed.get(node, 1) for node, value in in_force(world).items())
    faults.heal()
    world.run(10)
    assert len(values := seen(world)) == 1 and values.pop()[0] >= max(confirmed.values())
