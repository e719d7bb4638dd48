"""Revoking and renewing the keys of whole nodes, in simulation."""

from collections import defaultdict
from functools import partial

import pytest

from iceflow.cluster.backups import log
from iceflow.cluster.flowgraph.document import Flowgraph, Offer
from iceflow.cluster.membership.revocations import revoke
from iceflow.cluster.transfer import serving
from iceflow.codec.messages import encode
from iceflow.net.fetching.content_keys import CONTENT_KEY
from iceflow.net.fetching.documents import DocumentFetcher
from iceflow.net.packets.name import digits, generic
from iceflow.net.security.cipher import derive, encrypt, encrypt_repeatably
from iceflow.net.security.keys import DAY
from iceflow.net.security.trust import KeyedTrust
from iceflow.net.transport.registrar import Registrar
from iceflow.stream.protocol.names import RunNames
from iceflow.stream.revocation_news import RevocationNews
from tests.cluster.flows import DOUBLED, daemons, doubling, finish
from tests.sim.world import Listed

NODES = {"a": ["read"], "b": ["double"], "c": ["out"], "spare": Offer(spare=True)}


def running(seed=0, **options):
    """A world whose flow is under way, and slow enough to stay so for a while."""
    world = daemons(NODES, seed, doubling(Listed(range(100), batch=1)), keys=True, **options)
    world.job_seconds = 0.05
    world.run_until(lambda: world.results["out"] and len(world.hosts["a"].node.membership.nodes) == 4)
    return world


def holder(world, name, **options):
    endpoint = world.net.endpoint(world.net.forwarders[0])
    return endpoint, KeyedTrust(world.anchor.issue(name, now=world.clock.wall(), **options), endpoint)


def gets_a_key(world, certificate, node, seconds=1.0):
    """Whether the node hands the key of its documents to the holder of this certificate."""
    endpoint, answers = world.net.endpoint(world.net.forwarders[0]), []
    world.run_until(lambda: endpoint.connected)
    key_id, hint = world.hosts[node].node.membership.network.document_keys.use().id, world.names.hint(node)
    name = hint + CONTENT_KEY + generic(key_id) + generic(certificate) + generic(world.random.randbytes(8))
    endpoint.express(name, answers.append, lambda _: None, lifetime=seconds, hint=hint)
    world.run(seconds)
    return bool(answers)


def forget(world, name):
    """Expect that a node has stopped because it is revoked, and go on without it."""
    world.run_until(lambda: not world.hosts[name].up)
    assert [(node, "has been revoked" in str(error)) for node, error in world.errors] == [(name, True)]
    world.errors.clear()
    return world.hosts.pop(name)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("revoked", ["a", "b"])
def test_a_node_that_missed_the_drain_and_the_revocation_catches_up_and_the_flow_is_exact(revoked, seed):
    world = running(seed, forwarders=2)
    certificate = world.hosts[revoked].keys.certificate
    assert gets_a_key(world, certificate, "c", 0.1)
    world.crash("c")
    assert world.carry_out("drain", revoked) is None
    outcome = world.revoke(revoked)
    world.run_until(lambda: outcome)
    assert outcome == [["c"]]
    forget(world, revoked)
    world.restart("spare")
    world.start("c")
    world.run_until(lambda: world.hosts["c"].node.membership)
    handed = []
    world.hosts["c"].trust.encrypt_for(certificate, b"key", handed.append)
    assert len(world.results["out"]) < len(DOUBLED)
    assert finish(world) == DOUBLED
    assert not handed
    assert not any(gets_a_key(world, certificate, node) for node in world.hosts)
    assert all(revoked not in host.node.membership.nodes for host in world.hosts.values())


@pytest.mark.parametrize("side", ["before", "after"])
def test_a_node_that_is_killed_as_it_stores_the_revocation_confirms_it_when_it_is_back(side):
    world = running()
    _, reader = holder(world, "reader")
    world.on_commit = lambda host, instance: host.name == "b" and not instance and host.trust.revocations and side
    outcome = world.revoke("reader")
    world.run_until(lambda: not world.hosts["b"].up)
    world.on_commit = None
    world.start("b")
    world.run_until(lambda: outcome)
    assert outcome == [[]]
    assert finish(world) == DOUBLED
    for name in world.hosts:
        world.crash(name)
    world.start("b")
    world.run(3)
    assert not gets_a_key(world, reader.certificate, "b")
    assert gets_a_key(world, holder(world, "reader")[1].certificate, "b")


def test_a_node_that_is_revoked_with_its_instances_is_refused_until_it_returns_with_a_new_key():
    world = running()
    world.crash("b")
    world.revoke("b")
    world.run(1)
    written = len(world.results["out"])
    world.start("b")
    world.hosts["b"] = forget(world, "b")
    world.run(3)
    assert len(world.results["out"]) == written
    world.renew("b")
    world.start("b")
    assert finish(world) == DOUBLED


def test_an_answer_that_there_are_none_hides_no_revocation():
    world = running(forwarders=2, delay=0.02)
    world.revoke("liar")
    world.run(1)
    liar, its_trust = holder(world, "liar")
    nothing = encode({"v": 1, "marks": [], "statements": [], "certificate": its_trust.certificate})
    liar.serve(world.names.revoked, lambda request: request.reply(its_trust.sign(request.name, nothing)))
    world.crash("a")
    world.crash("c")  # those that are left are further away than the liar
    endpoint, trust = holder(world, "reader")
    Registrar(liar).register(world.names.sync)
    world.run(0.1)
    trust.learn(world.hosts["b"].keys.certificate)
    RevocationNews(endpoint, trust)
    world.run(0.5)
    assert list(trust.revoked.by_node) == ["liar"]


def test_only_an_admin_that_is_not_revoked_can_revoke_and_what_it_revoked_before_stays_so():
    world = daemons(keys=True, start=False)
    (_, plain), (_, old), (_, new) = (
        holder(world, "x"),
        holder(world, "old", admin=True),
        holder(world, "new", admin=True),
    )
    now = world.clock.wall()
    revoke(plain, "a", now, Flowgraph())
    assert plain.revoked.statements() == []
    revoke(old, "a", now, Flowgraph())
    new.revoked.add(old.revoked.statements())
    revoke(new, "old", now, Flowgraph())
    revoke(old, "b", now - 60, Flowgraph())
    _, late = holder(world, "late")
    late.revoked.add([*reversed(new.revoked.statements()), *old.revoked.statements()])
    assert sorted(late.revoked.by_node) == ["a", "old"]


def test_keys_that_near_their_end_are_a_problem_and_the_flow_outlives_them_once_they_are_renewed():
    world = daemons(NODES, 0, doubling(Listed(range(100), batch=1)), keys=True, start=False)
    world.job_seconds = 0.2
    for name in world.hosts:
        world.renew(name, valid_for=12)
        world.start(name)

    def expiring():
        hosts = world.hosts.values()
        return [p["kind"] for host in hosts for p in host.node.status()["problems"]].count("key-expiring")

    world.run(6)
    assert expiring() == 0
    world.run(4.8)
    assert expiring() == 4
    for name in world.hosts:
        world.renew(name, valid_for=100 * DAY)
    assert expiring() == 0
    world.run(3)
    assert len(world.results["out"]) < len(DOUBLED)
    world.add("late", Offer(spare=True))  # it must verify the plan, which the coordinator's first key signed
    world.start("late")
    assert finish(world) == DOUBLED


@pytest.mark.parametrize("commits", [1, 2, 3, 5, 8])
def test_a_coordinator_that_is_killed_in_its_drain_and_then_revoked_completes_it_with_a_new_key(commits):
    world, left = running(), [commits]

    def kill_during_the_drain(host, instance):
        if host.name == "a" and host.node.membership.plan.drained:
            left[0] -= 1
        return "after" if host.name == "a" and left[0] == 0 else None

    world.on_commit = kill_during_the_drain
    world.request("drain", "a")
    world.run_until(lambda: not world.hosts["a"].up or world.hosts["a"].node.ending())
    world.on_commit = None
    world.crash("a")
    outcome = world.revoke("a")
    world.run_until(lambda: outcome)
    world.renew("a")
    world.start("a")
    assert finish(world) == DOUBLED
    assert "a" not in {host.node.membership.identity.coordinator for host in world.hosts.values()}


def test_the_flowgraph_can_still_be_read_after_many_revocations():
    world = running()
    world.job_seconds = 1.0
    network = world.hosts["a"].node.membership.network
    for number in range(20):
        outcome = world.revoke(f"reader-{number}")
        world.run_until(lambda: outcome)  # noqa: B023
        network.document_keys.use()  # as an answer to `iceflow status` does
    identity, states = world.hosts["a"].node._identity, []
    endpoint, trust = holder(world, "console")
    world.run_until(lambda: endpoint.connected)
    name = world.names.conf("a", identity.store_id) + digits(identity.published)
    DocumentFetcher(endpoint, trust, name, states.append, hint=world.names.hint("a"), signed_by="a")
    world.run(2)
    assert states


def test_a_node_that_joins_afterwards_hands_out_no_key_although_its_first_question_was_lost(monkeypatch):
    world = running()
    _, reader = holder(world, "reader")
    outcome = world.revoke("reader")
    world.run_until(lambda: outcome)
    monkeypatch.setattr(RevocationNews, "ask", lambda self: None)
    world.add("late", Offer(spare=True))
    world.start("late")
    world.run_until(lambda: world.hosts["late"].node.membership)
    assert not gets_a_key(world, reader.certificate, "late")
    assert gets_a_key(world, world.hosts["a"].keys.certificate, "late")


def test_a_copy_of_a_revoked_nodes_state_does_not_open_what_the_node_gives_away_after_its_return(monkeypatch):
    used, prefixes, backup = defaultdict(set), set(), RunNames.backup

    def noting_secret(function, secret, *arguments):
        used[function].add(secret)
        return function(secret, *arguments)

    def noting_prefix(names, *arguments):
        prefixes.add(prefix := backup(names, *arguments))
        return prefix

    monkeypatch.setattr(serving, "encrypt_repeatably", partial(noting_secret, encrypt_repeatably))
    monkeypatch.setattr(log, "encrypt", partial(noting_secret, encrypt))
    monkeypatch.setattr(RunNames, "backup", noting_prefix)
    world = running()
    world.crash("b")
    stolen = world.hosts["b"].store.get(b"node")
    outcome = world.revoke("b")
    world.run_until(lambda: outcome)
    world.renew("b")
    world.start("b")
    world.run_until(lambda: "b" in world.hosts["a"].node.membership.nodes)
    assert world.carry_out("drain", "b") is None
    guesses = {stolen[at : at + 32] for at in range(len(stolen))}
    guesses |= {derive(guess, prefix) for guess in guesses for prefix in prefixes}
    assert used.keys() == {encrypt, encrypt_repeatably}  # of the commits, and of the stores
    assert all(secrets.isdisjoint(guesses) for secrets in used.values())
    assert finish(world) == DOUBLED
