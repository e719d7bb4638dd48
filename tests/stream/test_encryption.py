"""Records and state cross simulated links only as ciphertext, and key holders read them through any fault."""

from collections import Counter
from random import Random

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

import iceflow as ice
from iceflow.cluster.backups import log
from iceflow.cluster.transfer import serving
from iceflow.model.graph import InstanceId
from iceflow.net.fetching.claims import CLAIM
from iceflow.net.fetching.content_keys import CONTENT_KEY, KeyFetcher, serve_keys
from iceflow.net.packets.name import generic
from iceflow.net.packets.packet import make_data
from iceflow.net.security import cipher
from iceflow.net.security.keys import Anchor
from iceflow.net.security.trust import KeyedTrust
from iceflow.stream.producing.layout import CONTENT_KEYS
from iceflow.stream.protocol.run_network import RunNetwork
from tests.sim.faults import altered
from tests.sim.network import parse
from tests.sim.world import Collect, Listed, World, run_through_faults

READ = InstanceId("read", 1)
APART = {"a": ["read"], "b": ["write"]}
WORDS = [Random(n).randbytes(16) for n in range(200)]  # random, so that compression does not hide them
BLOBS = [Random(n).randbytes(20_000) for n in range(6)]
LARGE_BLOBS = [Random(n).randbytes(200_000) for n in range(3)]  # too large for envelopes, so they are fetched by name


def copying(records, pause=0.01, **options):
    flow = ice.Flow("copy")
    flow.source(Listed(records, pause=pause), name="read", **options).sink(Collect(), name="write")
    return flow


def written(world):
    return [record for _, record in world.finish()["write"]]


def recording(world):
    """All that crosses between the first two forwarders from now on."""
    frames = bytearray()
    world.net.forwarders[0].trunks[0].tap = lambda frame, sender: frames.extend(frame)
    return frames


def stored_keys(world):
    return [row.removeprefix(CONTENT_KEYS) for row, _ in world.disks[READ].scan(CONTENT_KEYS)]


@pytest.mark.parametrize("records", [WORDS, BLOBS], ids=["in manifests", "in objects"])
@pytest.mark.parametrize("public", [None, False, True])
def test_a_link_shows_records_only_if_their_step_is_public(records, public):
    world = World(copying(records, public=public), nodes=APART, forwarders=2, keys=True)
    link = recording(world)
    assert written(world) == records
    assert {record[:16] in link for record in records} == {bool(public)}


@pytest.mark.parametrize("everything", [False, True])
def test_public_opens_no_step_that_was_not_chosen(everything):
    flow = ice.Flow("steps")
    read = flow.source(Listed(WORDS), name="read", public=False if everything else None)
    opened = read.map(lambda word: word[::-1], name="open", public=not everything or None)
    opened.sink(Collect(), name="write")
    program = flow.compile().made_public() if everything else flow.compile()
    world = World(program, nodes={"a": ["read", "write"], "b": ["open"]}, forwarders=2, keys=True)
    link = recording(world)
    assert written(world) == [word[::-1] for word in WORDS]
    assert [word for word in WORDS if word in link or word[::-1] not in link] == []


def counting_in_public(replicas=None):
    """A flow whose results are all public, and whose state holds `WORDS`."""

    def count(state, number):
        return state or WORDS[number % 20], [number]

    flow = ice.Flow("moving")
    pairs = flow.source(Listed([(n % 20, n) for n in range(3000)], pause=0.02), name="read")
    pairs.stateful(count, name="count", instances={"min": 1, "max": 2}, replicas=replicas).sink(Collect(), name="write")
    nodes = {"a": ["read", "write"], "b": ["count"], "c": []}
    return World(flow.compile().made_public(), nodes=nodes, forwarders=2, keys=True)


@pytest.mark.parametrize("replicas", [1, 2])
def test_state_that_moves_or_is_backed_up_stays_hidden_even_if_all_results_are_public(replicas):
    world = counting_in_public(replicas)
    link = recording(world)
    world.run_until(lambda: len(world.results["write"]) > 100)
    assert world.carry_out("scale", "count", 2) is None and world.carry_out("drain", "b") is None
    assert sorted(number for _, number in written(world)) == list(range(3000))
    assert world.host_of("count/1").name != "b" and not any(word in link for word in WORDS)


@pytest.mark.parametrize("module", [log, serving], ids=["commits", "store"])
def test_only_the_planned_backup_is_handed_the_keys_of_an_instances_commits_and_of_its_store(module, monkeypatch):
    def serve_and_note(endpoint, trust, prefix, secret_of, **options):
        def note_and_look_up(key_id):
            asked.append(prefix + CONTENT_KEY + generic(key_id))
            return secret_of(key_id)

        serve_keys(endpoint, trust, prefix, note_and_look_up, **options)
        return lambda: None  # so that it can still be asked when the copy is complete

    def is_answered(node):
        answers, question = [], generic(world.hosts[node].keys.certificate) + generic(world.random.randbytes(8))
        endpoint.express(asked[0] + question, answers.append, lambda _: None, hint=world.names.hint("b"))
        world.run(0.5)
        return bool(answers)

    asked = []
    monkeypatch.setattr(module, "serve_keys", serve_and_note)
    world = counting_in_public()
    endpoint = world.net.endpoint(world.net.forwarders[0])
    world.run_until(lambda: len(world.results["write"]) > 100)
    assert world.carry_out("drain", "b", to="c") is None
    assert {node: is_answered(node) for node in "ac"} == {"a": False, "c": True}


@pytest.mark.parametrize("seed", range(6))
def test_no_nonce_is_used_twice_under_one_key_through_crashes(seed, monkeypatch):
    """It sees every encryption, also those of commits that a crash has lost."""
    uses = Counter()

    class Counting:
        def __init__(self, secret):
            self.secret, self.decrypt = secret, AESGCM(secret).decrypt

        def encrypt(self, nonce, *rest):
            uses[self.secret, nonce] += 1
            return AESGCM(self.secret).encrypt(nonce, *rest)

    monkeypatch.setattr(cipher, "AESGCM", Counting)
    world = World(copying(WORDS), seed, nodes=APART, forwarders=2, keys=True)
    for start in (0.05, 0.15):
        world.clock.call_later(start, lambda: world.restart("a", down=0.02))
    assert [record for _, record in run_through_faults(world)["write"]] == WORDS
    assert len({secret for secret, _ in uses}) > 3 and set(uses.values()) == {1}


def truncated(frame, data):
    return make_data(data.name, data.content[:-1], final_block=data.final_block)


@pytest.mark.parametrize("damage", [truncated, lambda frame, data: altered(frame, data.content)])
@pytest.mark.parametrize(
    ("word", "reasons"), [(b"data", {"bad digest"}), (CONTENT_KEY, {"bad signature", "untrusted key"})]
)
def test_a_damaged_ciphertext_is_counted_and_fetched_again(damage, word, reasons):
    world = World(copying(LARGE_BLOBS), nodes=APART, keys=True)
    face = world.net.face(world.hosts["a"].endpoint)

    def damage_once(frame, sender):
        what, packet = parse(frame)
        if what != "data" or not packet.name.startswith(world.names.instance(READ)):
            return frame
        if word not in packet.name or CLAIM in packet.name:
            return frame
        face.hook = None
        return damage(frame, packet)

    face.hook = damage_once
    assert written(world) == LARGE_BLOBS
    assert sum(world.hosts["b"].endpoint.drops.counts[reason] for reason in reasons) == 1


def test_a_backlog_keeps_its_key_through_restarts_and_keys_that_nothing_needs_go():
    world = World(copying(range(3000), pause=0.05), nodes=APART, keys=True)
    world.run_until(lambda: world.results["write"])
    world.crash("b")
    for _ in range(3):
        world.restart("a")
        world.run(0.2)
    assert len(stored_keys(world)) > 2
    world.start("b")
    world.run(2)
    world.restart("a")
    world.run(2)
    assert len(stored_keys(world)) <= 2
    assert written(world) == list(range(3000))


@pytest.mark.parametrize("asker", ["member", "stranger", "expired"])
def test_a_content_key_is_handed_only_to_a_valid_certificate_of_the_application(asker):
    world = World(copying(WORDS, retain=True), nodes=APART, keys=True)
    world.finish()
    endpoint, now, secrets = world.net.endpoint(world.net.forwarders[0]), world.clock.wall(), []
    trust = KeyedTrust(world.anchor.issue("asker", now=now), endpoint)
    trust.learn(world.hosts["a"].keys.certificate)
    if asker == "stranger":
        trust.certificate = Anchor.create(world.app, now).issue("asker", now=now).certificate
    elif asker == "expired":
        trust.certificate = world.anchor.issue("asker", now=now - 100, valid_for=10).certificate
    answers = []
    world.net.face(endpoint).tap = lambda frame, sender: answers.append(parse(frame)[0] == "data")
    network = RunNetwork(endpoint, None, trust, world.names)
    network.place(READ, "a")
    (key_id,) = stored_keys(world)
    KeyFetcher(
        endpoint, trust, world.names.instance(READ), key_id, lambda *asked: network.ask(READ, *asked), secrets.append
    )
    world.run(3)
    assert any(answers) == (asker == "member")
    assert secrets == ([world.disks[READ].get(CONTENT_KEYS + key_id)] if asker == "member" else [])
