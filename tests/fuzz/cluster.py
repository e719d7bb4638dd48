"""The fuzz targets for plans, ballots and the other messages between a run's nodes, and for what a backup is sent."""

from iceflow.cluster.access import Outsider
from iceflow.cluster.admin.asking import AdminReply, AdminRequest, RequestParameters
from iceflow.cluster.backups.messages import BackupEntry
from iceflow.cluster.backups.recording import decode_changes, encode_changes
from iceflow.cluster.failover.evidence import (
    ConsumedStream,
    Evidence,
    EvidenceQuestion,
    Neighbour,
    ProducedStream,
    RestNote,
)
from iceflow.cluster.flowgraph.document import Flowgraph
from iceflow.cluster.plan.owners import Backup, Owner, Rebuild, Takeover
from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.plan.seals import SealReader, Warrant, seal
from iceflow.cluster.plan.voting import Ballot, Round
from iceflow.codec.messages import decode, encode
from iceflow.model.graph import InstanceId
from iceflow.runtime.turn.checkpoint import Position
from iceflow.store import MemoryStore
from iceflow.store.batch import WriteBatch
from iceflow.stream.protocol.manifest import StreamProgress
from iceflow.stream.protocol.rescaling import Rescale
from tests.fuzz.channels import NAMES, Bench

READ, COUNT = InstanceId("read", 1), InstanceId("count", 1)
POSITION = Position(4, bytes(8), records=20)
REBUILD = Rebuild(2**62, {READ: POSITION}, {COUNT: StreamProgress(3, 1000)}, 3, 1000, False, {"count": 1}, 0, 20, 20)
BACKUPS = (Backup("b", "store-b", 2, is_current=True, is_leaving=True), Backup("c", "store-c", 5))
PLAN = Plan(
    counts={"read": 1, "count": 1},
    version=6,
    owners={
        READ: Owner("a", "store-a", 2, BACKUPS, "store-c", 6, "store-d", "takeover"),
        COUNT: Owner("b", "store-b", 3, origin="forced", rebuild=REBUILD),
    },
    coordinator="a",
    voters={"store-a": "a", "store-b": "b", "store-c": "c"},
    replicas={"read": 2},
    rescale=Rescale(6, "count", 2, 1),
    replaced={"store-d": 4},
    takeovers=(Takeover("d", 1.5, False, {"read/1": "a"}, {"count/1": "its state"}),),
)
BALLOT = Ballot(6, Round(2, "store-b"), Round(0, "store-a"), PLAN.encode())
SEALED_KEY = "decided/store-a"


def plans(data):
    """The first byte chooses a plan or a ballot, bare or sealed."""
    choice, content = sum(data[:1]) % 4, data[1:]
    kind = (Plan, Ballot)[choice % 2]
    if choice < 2:
        value = kind.decode(content)
    else:
        with Bench() as bench:
            unsealed = SealReader(Outsider(bench.endpoint, bench.trust, NAMES), kind).read(SEALED_KEY, content)
        value = unsealed.value
    kind.decode(value.encode())
    if kind is Plan:
        value.unfinished(Flowgraph())
        value.is_majority(store for owner in value.owners.values() for store in owner.stores)


def plans_samples():
    bench = Bench()
    access, request = Outsider(bench.endpoint, bench.trust, NAMES), AdminRequest("replace", "d", decider="a")
    warrant = Warrant(bench.trust.sign(NAMES.admin_request("admin"), encode(request)), b"")
    return [
        b"\x00" + PLAN.encode(),
        b"\x01" + BALLOT.encode(),
        b"\x01" + Ballot(1, Round(1, "store-a")).encode(),
        b"\x02" + seal(access, "a", SEALED_KEY, Plan({"read": 1}, 1), warrant),
        b"\x03" + seal(access, "a", SEALED_KEY, Ballot(1)),
    ]


def backups(data):
    """The first byte chooses an entry of a backup's stream, or the changes of a commit."""
    if sum(data[:1]) % 2:
        MemoryStore().commit(decode_changes(data[1:]))
    else:
        entry = decode(data[1:], BackupEntry)
        NAMES.backup("a", READ, 1, entry.token)
        assert decode(encode(entry), BackupEntry) == entry


def backups_samples():
    batch = WriteBatch()
    batch.delete_prefix(b"R")
    batch.put(b"key", b"a value")
    batch.delete(b"other")
    entries = [
        BackupEntry("commits", "0123456789abcdef", 7, 3, bytes(32), bytes(8)),
        BackupEntry("store", "0123456789abcdef"),
        BackupEntry("files", "0123456789abcdef", handover=6),
        BackupEntry("probe", "0123456789abcdef"),
    ]
    return [*(b"\x00" + encode(entry) for entry in entries), b"\x01" + encode_changes(batch)]


_NOTES = {COUNT: RestNote(2, {READ: 20}, {InstanceId("out", 1): 5}, 20, 5)}
_NEIGHBOUR = Neighbour({COUNT: ProducedStream(POSITION, {3: POSITION}, False)}, {COUNT: ConsumedStream(POSITION, True)})
_MESSAGES = [
    (AdminRequest, AdminRequest("replace", "d", None, 6, "b", ["e"], accepts_loss=True, decider="a")),
    (RequestParameters, RequestParameters(b"a signed packet", b"a certificate")),
    (AdminReply, AdminReply("a", 6, 5, 6, "a reason", achieved=[3], is_idle=True)),
    (EvidenceQuestion, EvidenceQuestion(["d", "e"])),
    (Evidence, Evidence({READ: _NEIGHBOUR}, _NOTES)),
    (dict[InstanceId, RestNote], _NOTES),
]


def replacing(data):
    """The first byte chooses one of the messages by which a lost node is replaced."""
    kind, _ = _MESSAGES[sum(data[:1]) % len(_MESSAGES)]
    decode(encode(decode(data[1:], kind)), kind)


def replacing_samples():
    return [bytes([number]) + encode(message) for number, (_, message) in enumerate(_MESSAGES)]
