"""The invariants about names, commits and room, checked from outside: on what stores commit and links carry."""

import math
from collections import defaultdict
from functools import partial

from iceflow.codec.mixed import unmix
from iceflow.model.graph import InstanceId
from iceflow.net.channels.session import CLOSED, OPEN
from iceflow.net.fetching.claims import CLAIM
from iceflow.net.fetching.pieces import QUARTERS
from iceflow.net.packets.link import Frame
from iceflow.net.packets.name import digits, generic, keyword, read_digits, segment, split, to_uri
from iceflow.net.packets.packet import DATA, Data, Interest
from iceflow.net.security.cipher import NONCE_BYTES
from iceflow.runtime.flow_control import budgets
from iceflow.runtime.turn.checkpoint import Checkpoint
from iceflow.store.batch import WriteKind
from iceflow.stream.index.instance_index import stored_delivery
from iceflow.stream.producing.layout import CONTENT_KEYS, PROGRESS, PUBLIC, LogId, object_key
from iceflow.stream.protocol.manifest import ENTRY_COST, Manifest, chain_hash
from iceflow.stream.protocol.names import MANIFEST_LOG
from iceflow.stream.protocol.rescaling import RescaleStage
from tests.sim.checks.envelopes import EnvelopeChecker
from tests.sim.checks.history import Histories
from tests.sim.process import Violation

# Answers to these describe the moment. Their names are random, so only a repeated Interest gets a second one.
_WORDS = ["head", "status", "lookup", "verdict", "content-key", "revocations", "alive"]
_QUESTIONS = (*map(generic, _WORDS), OPEN, CLAIM, b"state-")
_ENVELOPE = generic("envelope")


class CommittedLog:
    """All that was ever committed of one log, and how far each of its readers has committed."""

    def __init__(self, producer, log, readers):
        self.producer, self.log = producer, log
        self.contents, self.manifests = [], []
        self.costs = [0]  # of the first n entries together
        self.read = dict.fromkeys(readers, 0)
        self.frontier = 0  # of the last manifest
        self.prefix = None  # of its entries' names, once the run has its id
        self.skipped = 0  # its entries are numbered on from here

    def __str__(self):
        if self.log == PROGRESS:
            return f"the progress log of {self.producer}"
        return f"the stream from {self.producer} to {self.log.actor}/{self.log.number}"

    @property
    def backlog_bytes(self):
        return self.costs[-1] - self.costs[min(self.read.values())]


class InvariantChecker:
    """Sees every commit, packet and envelope of the nodes, and raises `Violation` if one breaks an invariant.

    A commit counts only once it is durable on all copies. Whatever could still be taken back must not have been seen.
    """

    def __init__(self, graph, disks, contents, histories=None, sessions=None):
        self.histories = Histories() if histories is None else histories
        self.envelopes = EnvelopeChecker(self._committed_log, self._budget, sessions)
        self.streams = {}  # by producer and LogId
        self.indexed = defaultdict(list)  # the records that each instance with an index has sent
        self.greatest_backlog_bytes = 0
        self._graph = graph
        self._disks = disks
        self._contents = contents  # of every name that was ever committed or answered
        self._limits = {producer: budgets.stream_limits(graph, producer) for producer in graph.ids}
        self._logs = defaultdict(dict)  # each producer's streams by their prefix in its store
        self._listed = defaultdict(list)  # for a producer and an object's key: the streams and manifests that list it
        self._stopped = set()  # the instances that have stopped early, and so need no more input
        self._continued = set()  # the instances whose public logs go on from an earlier edition
        self._nonces = {}  # for each secret and nonce, the object that they encrypted
        self._names = None
        self._served, self._segments = {}, {}
        self._rescaled = self.histories.rescaled  # room is not checked next to these, since their budgets change
        for producer in graph.ids:
            members = [m for spec in graph.loop_members(producer.actor) for m in spec.ids if m != producer]
            readers = {LogId.of(c): [c] for c in self._limits[producer]} | {PUBLIC: [], PROGRESS: members}
            for log, ids in readers.items():
                self._open(producer, log, ids)
        self._budgets = {(p, c): budgets.receive_budget(graph, p, c) for p in graph.ids for c in self._limits[p]}

    def on_run(self, names):
        """The run has its id."""
        self._names = names
        for stream in self.streams.values():
            self._name(stream)

    def _open(self, producer, log, readers):
        if (producer, log) not in self.streams:
            self.streams[producer, log] = self._logs[producer][log.prefix] = CommittedLog(producer, log, readers)
            if self._names is not None:
                self._name(self.streams[producer, log])

    def _name(self, stream):
        names, producer = self._names, stream.producer
        if stream.log == PUBLIC and not stream.contents and producer not in self._continued:
            stream.skipped = names.first_number
        reader = next(iter(stream.read), None)
        stream.prefix = names.progress(producer) if stream.log == PROGRESS else names.manifests(producer, reader)
        self._served[stream.prefix] = stream

    def on_write(self, instance, batch, node):
        """Return the function that checks this commit once it is durable. Room is judged by what has been read now."""
        read = {stream: min(stream.read.values(), default=0) for stream in self._logs[instance].values()}
        return partial(self._on_durable, instance, batch, self.histories[instance].write(node), read)

    def _on_durable(self, instance, batch, judge_events, read):
        if (checkpoint := Checkpoint.load(self._disks[instance])) is None:
            return
        if checkpoint.edition != self._names.edition:
            raise Violation(f"{instance} has committed in edition {checkpoint.edition}, not {self._names.edition}")
        counts = checkpoint.rescaling.counts.items()
        self._rescaled.update(actor for actor, count in counts if count != self._graph.actors[actor].instances)
        if checkpoint.rescaling.rescale is not None:
            self._rescaled.add(checkpoint.rescaling.rescale.actor)
        for actor, number in checkpoint.writer.log_ends:
            self._open(instance, LogId(actor, number), [InstanceId(actor, number)] if number else [])
        logs, full, grown = self._logs[instance], self._held_back(instance, read), False
        for change, key, value in batch.changes:
            stream = logs.get(key[:-8])
            if stream is not None and change is WriteKind.PUT:
                grown |= self._append(stream, int.from_bytes(key[-8:]) - stream.skipped, value)
            elif stream is not None:
                self._check_deletion(stream, int.from_bytes(key[-8:]))
            elif change is WriteKind.DELETE:
                for log, number in self._listed.get((instance, key), ()):
                    self._check_deletion(log, number)
        if full and grown:
            raise Violation(f"no room: {instance} made output while its backlog for {full} was full")
        for producer, position in checkpoint.positions.items():
            self._consume(self.streams[producer, LogId.of(instance)], instance, position.number, position.chain)
        for member, position in checkpoint.progress_positions.items():
            self._consume(self.streams[member, PROGRESS], instance, position.number, position.chain)
        judge_events()
        if checkpoint.stopped_early:
            self._stopped.add(instance)
            self.histories.started.add(instance)  # nobody waits for one that stops before it has started
        if checkpoint.stopped_early or not checkpoint.rescaling.is_active(self._graph, instance):
            self.histories[instance].pending.clear()  # nobody needs them, or they have been handed over

    def on_frame(self, frame, hosted):
        """Check a frame from a node that hosts the instances `hosted`."""
        packet = Frame(frame).packet
        if self._names is None or not packet:
            return
        if packet[0] != DATA:
            self._check_asked(Interest(packet).name, hosted)
            return
        data = Data(packet)
        name = data.name
        if name.startswith(self._names.sync) or any(word in name for word in _QUESTIONS):
            return
        if keyword("again") in name:
            data = Data(data.content)
            name = data.name
        self._bind(name, data.content)
        last = split(name)[-1]
        prefix = name[: -len(last)].removesuffix(QUARTERS)
        if stream := self._served.get(prefix):
            number = read_digits(last) - stream.skipped
            if stream.contents[number - 1 : number] != [data.content]:
                raise Violation(f"seen before it was committed: {to_uri(name)}")
        elif self._is_slot(prefix) and last != CLOSED:
            self.envelopes.on_segment(prefix, data.content)
        elif last[0] == segment(0)[0] and prefix not in self._segments and self._is_object(name):
            raise Violation(f"seen before it was committed: {to_uri(name)}")

    def leftovers(self):
        """Describe what is left that should be gone once the flow is done and all acknowledgements have arrived."""
        found = [f"{i} was never given {sorted(map(str, h.pending))}" for i, h in self.histories.items() if h.pending]
        for instance, disk in self._disks.items():
            if self._graph.actors[instance.actor].retain is None:
                prefixes = (b"w", b"o") if instance in self._stopped else (b"w", b"o", b"n")
                rows = [key for prefix in prefixes for key, _ in disk.scan(prefix)]
                found += [f"the store of {instance} still has {len(rows)} rows, such as {row}" for row in rows[:1]]
        return found

    def _committed_log(self, stream):
        log = LogId.of(stream.reader) if stream.log == MANIFEST_LOG else PROGRESS
        self._open(stream.producer, log, [stream.reader])
        return self.streams[stream.producer, log]

    def _budget(self, stream):
        if stream.log != MANIFEST_LOG or not self._rescaled.isdisjoint((stream.producer.actor, stream.reader.actor)):
            return math.inf
        return self._budgets.get((stream.producer, stream.reader), math.inf)

    def _is_slot(self, prefix):
        if _ENVELOPE not in prefix:
            return False
        return prefix.startswith(self._names.app + generic("node")) and split(prefix)[-3] == _ENVELOPE

    def _is_object(self, name):
        return any(name.startswith(self._names.data(producer) + digits(1)[:1]) for producer in self._logs)

    def _held_back(self, producer, read):
        """Return an actor that the producer had no room for, if there is one, when its streams were `read` so far."""
        if not self._rescaled.isdisjoint({producer.actor, *self._graph.neighbours(producer.actor)}):
            return None
        for edge in self._graph.edges_from(producer.actor).values():
            streams = self._limits[producer].items()
            full = [
                (log := self.streams[producer, LogId.of(consumer)]).costs[-1] - log.costs[read[log]]
                >= limits.limit_bytes
                and consumer not in self._stopped
                for consumer, limits in streams
                if consumer.actor == edge.target and edge.joins(producer.number, consumer.number)
            ]
            if not edge.feedback and (all if edge.link == "partition" else any)(full):
                return edge.target
        return None

    def _append(self, stream, number, content):
        """Return whether the entry lists objects."""
        if number != len(stream.contents) + 1:
            raise Violation(f"two contents, or a gap: entry {number} follows {len(stream.contents)} in {stream}")
        stream.contents.append(content)
        self._bind(stream.prefix + digits(stream.skipped + number), content)
        if stream.log == PROGRESS:
            stream.costs.append(stream.costs[-1] + ENTRY_COST)
            return False
        manifest, producer = Manifest.decode(content), stream.producer
        before, stream.frontier = stream.frontier, manifest.frontier
        took = manifest.marker is not None and manifest.marker.stage == RescaleStage.TOOK
        took |= stream.log == PUBLIC and producer.actor in self._rescaled  # the public log has no markers
        if before is None or (manifest.frontier is not None and manifest.frontier < before and not took):
            raise Violation(f"the frontier fell from {before} to {manifest.frontier} in {stream}")
        stream.manifests.append(manifest)
        stream.costs.append(stream.costs[-1] + manifest.cost_bytes)
        if stream.read:
            self.greatest_backlog_bytes = max(self.greatest_backlog_bytes, stream.backlog_bytes)
        for entry in manifest.objects:
            key = object_key(entry.partition, entry.number, 0)
            if int(entry.tag[0].removeprefix(b"epoch=")) < before:
                raise Violation(f"early: {entry.tag} follows the frontier {before} in {stream}")
            if entry.inline is None and self._disks[producer].get(key) is None:
                raise Violation(f"manifest {number} of {stream} was committed without its objects")
            name = self._list(stream, number, entry)
            self._bind(name, entry.digest)  # no packet has this name, only its segments do
            if entry.key_id is not None:
                self._check_encryption(self._disks[producer], entry, name)
        if before and any(entry.records > 1 and entry.raw_bytes < 4096 for entry in manifest.objects):
            self._check_mixed(stream, stored_delivery(self._disks[producer], producer, content), before)
        if stream.log == PUBLIC and self._graph.actors[producer.actor].index:
            delivery = stored_delivery(self._disks[producer], producer, content)
            self.indexed[producer] += [row for at in range(len(manifest.objects)) for row in delivery.batch(at).rows]
        return bool(manifest.objects)

    def _bind(self, name, content):
        """A name gets its content with its commit, even if nobody ever asks for it."""
        if self._contents.setdefault(name, content) != content:
            raise Violation(f"two contents: {to_uri(name)}")

    def _list(self, stream, number, entry):
        """Note that this entry of a log lists an object, and return the object's name."""
        name = self._names.object(stream.producer, entry.partition, entry.number, entry.tag)
        self._segments[name] = self._listed[stream.producer, object_key(entry.partition, entry.number, 0)]
        self._segments[name].append((stream, number))
        return name

    def _check_mixed(self, stream, delivery, frontier):
        for at, entry in enumerate(delivery.manifest.objects):
            if type(value := delivery.value(at)) is dict:
                if stream.log == PUBLIC:
                    raise Violation(f"a mixed object in {stream}")
                if min(batch.tag.epoch for batch in unmix(value, delivery.tags[at], entry.records)) < frontier:
                    raise Violation(f"early: a tag of a mixed object follows the frontier {frontier} in {stream}")

    def _check_encryption(self, disk, entry, name):
        secret = disk.get(CONTENT_KEYS + entry.key_id)
        if secret is None:
            raise Violation(f"{to_uri(name)} was committed without its content key")
        nonce = (entry.inline or disk.get(object_key(entry.partition, entry.number, 0)))[:NONCE_BYTES]
        if self._nonces.setdefault((secret, nonce), name) != name:
            raise Violation(f"a nonce was used twice under one key, the second time for {to_uri(name)}")

    def _check_deletion(self, stream, number):
        for reader, read in stream.read.items():
            if read < number and reader not in self._stopped:
                raise Violation(
                    f"deleted before its acknowledgement: entry {number} of {stream}; {reader} is at {read}"
                )

    def _consume(self, stream, reader, number, digest):
        before = stream.read[reader]
        if number == before:
            return
        if number < before:
            raise Violation(f"{reader} went back from entry {before} to {number} of {stream}")
        if number > len(stream.contents) or digest != chain_hash(stream.contents[number - 1]):
            raise Violation(f"seen before it was committed: {reader} has taken entry {number} of {stream}")
        if stream.log != PROGRESS and not self._fits(stream, reader, number):
            raise Violation(f"no room: {reader} held manifests {before + 1} to {number} of {stream} at once")
        stream.read[reader] = number

    def _fits(self, stream, reader, number):
        read = stream.read[reader]
        if not self._rescaled.isdisjoint((stream.producer.actor, reader.actor)):
            return True
        return number <= read + 1 or stream.costs[number] - stream.costs[read] <= self._budgets[stream.producer, reader]

    def _check_asked(self, name, hosted):
        """An object may be asked for only when it fits the receive window of some consumer on that node."""
        if name.endswith(segment(0)) and (
            listed := self._segments.get(name[: -len(segment(0))].removesuffix(QUARTERS))
        ):
            here = [(stream, reader, n) for stream, n in listed for reader in stream.read if reader in hosted]
            if here and not any(self._fits(*place) for place in here) and all(stream.read for stream, _ in listed):
                raise Violation(f"no room: {to_uri(name)} was asked for beyond the receive window")
