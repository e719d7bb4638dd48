"""An application's NDN namespace. `docs/protocol.md` describes every name that is built here.

Some words on the wire differ from the code's: `window` is a manifest, `report` an acknowledgement, `wish` an admin's
request and `verdict` the reply to it.
"""

from random import Random
from typing import Literal, TypeAlias

import msgspec

from iceflow.model.errors import ConfigError
from iceflow.model.graph import InstanceId
from iceflow.net.packets.name import Name, digits, from_uri, generic, is_uri, keyword, split, version
from iceflow.net.security.signing import MAX_APP_BYTES

_RANDOM_RUN_BITS = 21
_NUMBER_BITS = 40

LogKind: TypeAlias = Literal["window", "progress", "commits"]  # of manifests, progress updates, or a store's commits
MANIFEST_LOG: LogKind = "window"  # the word for it in names on the wire; it has nothing to do with time windows


def app_prefix(text: str) -> Name:
    """Parse an application's prefix. `/a/b` and `ndn:/a/b` are NDN URIs; other text is split at its slashes."""
    name = from_uri(text) if is_uri(text) else b"".join(generic(part) for part in text.split("/") if part)
    if not 0 < len(name) <= MAX_APP_BYTES or len(split(name)) > 16:
        raise ConfigError(f"an application's prefix has 1 to 16 components and at most {MAX_APP_BYTES} bytes: {text!r}")
    if split(name)[0] in (generic("localhost"), generic("localhop")):
        raise ConfigError(f"{text!r} lies in the forwarders' own namespace; choose another prefix")
    return name


def draw_run(wall: float, random: Random) -> int:
    """Return a new run id: the Unix time in milliseconds, followed by random bits."""
    return (int(wall * 1000) % 2**42) << _RANDOM_RUN_BITS | random.getrandbits(_RANDOM_RUN_BITS)


def run_started_at(run: int) -> float:
    return (run >> _RANDOM_RUN_BITS) / 1000


def first_number_of(edition: int) -> int:
    """What this edition numbers comes after this, and all that earlier ones numbered comes before it."""
    return edition << _NUMBER_BITS


def first_number_after_loss(plan_version: int) -> int:
    """Return where an instance that this plan rebuilds numbers on from. No edition and no earlier plan gets so far."""
    return (2**22 + plan_version % 2**22) << _NUMBER_BITS


class AppNames(msgspec.Struct, frozen=True):
    """The names that do not depend on the run."""

    app: Name

    def instance(self, instance: InstanceId) -> Name:
        return self.app + _instance(instance)

    def data(self, producer: InstanceId) -> Name:
        return self.instance(producer) + generic("data")

    def head(self, producer: InstanceId) -> Name:
        return self.instance(producer) + generic("head")

    def latest(self, actor: str) -> Name:
        return self.app + generic(actor) + generic("latest")

    def keys(self, actor: str) -> Name:
        """Return the prefix under which an actor's index finds the latest record of each key."""
        return self.app + generic(actor) + generic("key")

    def node(self, node: str) -> Name:
        return self.app + generic("node") + generic(node)

    def status(self, node: str) -> Name:
        return self.node(node) + generic("status")

    def revocations(self, node: str) -> Name:
        return self.node(node) + generic("revocations")

    @property
    def sync(self) -> Name:
        """The prefix of all sync groups and questions. A process registers this prefix, and never a longer one.

        A longer prefix would hide the routes to other hosts if they lack the ChildInherit flag, as NLSR 24.08's do.
        """
        return self.app + generic("sync")

    @property
    def hello(self) -> Name:
        return self.sync + keyword("hello")

    @property
    def revoked(self) -> Name:
        return self.sync + keyword("revoked")

    @property
    def find(self) -> Name:
        return self.sync + keyword("find")


class RunNames(AppNames, frozen=True):
    """The names of one run. No packet of another run matches any of them."""

    run: int
    origin: float = 0.0  # see `NodeIdentity.origin`; only the run's own nodes set it
    # How often an upgrade has changed the graph. A step's name may then pass to another step, and its streams begin
    # anew. So the streams between instances have other names in each edition, and all else is numbered on from
    # `first_number`. Readers outside the run need not know the edition.
    edition: int = 0

    @property
    def first_number(self) -> int:
        return first_number_of(self.edition)

    def object(self, producer: InstanceId, partition: int, number: int, tag: list[bytes]) -> Name:
        return self.data(producer) + digits(partition) + digits(number) + self.object_suffix(tag)

    def object_suffix(self, tag: list[bytes]) -> Name:
        """Return what follows the number in an object's name."""
        return version(self.run) + b"".join(map(generic, tag))

    def manifests(self, producer: InstanceId, consumer: InstanceId | None) -> Name:
        """Return the prefix of the manifests for one consumer, or with None of the public manifests."""
        reader = keyword("public") + digits(0) if consumer is None else _instance(consumer)
        edition = 0 if consumer is None else self.edition
        return self.instance(producer) + generic(MANIFEST_LOG) + reader + version(self.run + edition)

    def progress(self, producer: InstanceId) -> Name:
        return self.instance(producer) + generic("progress") + version(self.run + self.edition)

    def acknowledgements(self, consumer: InstanceId, producer: InstanceId) -> Name:
        """Return the prefix under which a named subscriber acknowledges a publisher's manifests."""
        report = generic("report") + _instance(producer) + version(self.run) + generic(MANIFEST_LOG)
        return self.instance(consumer) + report

    def envelopes(self, sender: str) -> Name:
        """Return the prefix of a node's channels to the other nodes."""
        return self.hint(sender) + generic("envelope")

    def group(self, actor: str) -> Name:
        """Return the prefix of the sync group in which a consumer actor's urgent streams are announced."""
        return self.sync + generic(actor) + version(self.run)

    def paced_group(self, actor: str) -> Name:
        """Return the prefix of the sync group in which all streams to a consumer actor are announced."""
        return self.sync + keyword("paced") + generic(actor) + version(self.run)

    @property
    def notices(self) -> Name:
        """The prefix of the Interests by which nodes say how far their flowgraphs are."""
        return self.sync + keyword("conf") + version(self.run)

    def hint(self, node: str) -> Name:
        """Return the ForwardingHint that leads to a node."""
        return self.node(node) + version(self.run)

    def conf(self, node: str, store: str) -> Name:
        """Return the prefix of the changes and the states of the flowgraph that a node serves."""
        return self.node(node) + generic("conf") + version(self.run) + generic(store)

    def lookups(self, node: str) -> Name:
        """Return the prefix under which a node searches the indexes of the instances that it hosts."""
        return self.node(node) + generic("lookup") + version(self.run)

    def seal(self, node: str, entry: str, plan_version: int) -> Name:
        """Return the name under which a node signs a plan or a ballot, for the flowgraph's entry with this key."""
        return self.node(node) + generic("plan") + version(self.run) + generic(entry) + digits(plan_version)

    def alive(self, node: str, store: str) -> Name:
        """Return the prefix under which a node answers that it is up, with this state directory."""
        return self.node(node) + generic("alive") + version(self.run) + generic(store)

    def backup(self, owner: str, instance: InstanceId, generation: int, token: str) -> Name:
        """Return a prefix under which the node `owner` serves an instance's commits, store or files to backups."""
        return self._store(owner, instance) + generic(f"{generation}-{token}")

    def snapshot(self, node: str, instance: InstanceId, plan_version: int) -> Name:
        """Return the prefix under which a node serves an instance's store for the snapshot that this plan began."""
        return self._store(node, instance) + generic(f"snapshot-{plan_version}")

    def _store(self, node: str, instance: InstanceId) -> Name:
        return self.node(node) + generic("state") + version(self.run) + _instance(instance)

    def question(self, asker: str) -> Name:
        """Return the prefix of the packets in which a process signs the questions of its inquiries."""
        return self.node(asker) + generic("question") + version(self.run)

    def inquiries(self, node: str) -> Name:
        """Return the prefix of the Interests that carry such a question to a node, and of their receipts."""
        return self.node(node) + generic("inquiry") + version(self.run)

    def answers(self, node: str) -> Name:
        return self.node(node) + generic("answer") + version(self.run)

    def assignments(self, admin: str) -> Name:
        """Return the prefix of the packets in which an admin signs new values of settings."""
        return self.node(admin) + generic("settings") + version(self.run)

    def admin_request(self, admin: str) -> Name:
        return self.node(admin) + generic("wish") + version(self.run)

    def admin_reply(self, coordinator: str) -> Name:
        return self.node(coordinator) + generic("verdict") + version(self.run)


def _instance(instance: InstanceId) -> Name:
    return generic(instance.actor) + digits(instance.number)
