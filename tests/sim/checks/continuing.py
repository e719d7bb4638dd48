"""Checking a run that does not begin empty: in a later edition of its graph, or when it is restored from a snapshot.

Each gets a checker of its own, which takes over what goes on. All share the contents of every name ever answered.
"""

from collections import defaultdict

from iceflow.model.graph import InstanceId
from iceflow.runtime.turn.checkpoint import Checkpoint
from iceflow.stream.producing.layout import PROGRESS, PUBLIC, LogId
from iceflow.stream.protocol.manifest import chain_hash
from tests.sim.checks.invariants import InvariantChecker
from tests.sim.process import Violation


class ContinuingChecker(InvariantChecker):
    def __init__(self, graph, disks, earlier, histories, names):
        super().__init__(graph, disks, earlier._contents, histories, earlier.envelopes.sessions)
        self._earlier, self._names, self._nonces = earlier, names, earlier._nonces

    def _take_over(self, producer, log, entries=None):
        """Begin a log with the first `entries` of the earlier checker's, or with all."""
        old = self._earlier.streams[producer, log]
        self._open(producer, log, list(old.read))
        stream = self.streams[producer, log]
        stream.skipped, stream.contents, stream.manifests = old.skipped, old.contents[:entries], old.manifests[:entries]
        stream.costs = old.costs[: len(stream.contents) + 1]
        for number, manifest in enumerate(stream.manifests, 1):
            stream.frontier = manifest.frontier
            for entry in manifest.objects:
                self._list(stream, number, entry)
        if log == PUBLIC:
            records = sum(manifest.records for manifest in stream.manifests)
            self.indexed[producer] = self._earlier.indexed[producer][:records]
        return stream


class EditionChecker(ContinuingChecker):
    """Follows `earlier` into an `Edition`. It renames what is kept in `disks` and in the histories, in place."""

    def __init__(self, graph, disks, earlier, names, edition):
        histories, renamed = earlier.histories, {step.stored_name: name for name, step in edition.kept.items()}

        def rename(instances):
            return {InstanceId(renamed[i.actor], i.number): i for i in instances if i.actor in renamed}

        for by_instance in (disks, histories):
            kept = {new: by_instance[old] for new, old in rename(by_instance).items()}
            by_instance.clear()
            by_instance.update(kept)
        for instance, history in histories.items():
            history.go_on_as(instance, keeps_frontier=_keeps_frontier(graph.actors[instance.actor]))
        histories.rescaled = {renamed[actor] for actor in histories.rescaled if actor in renamed}
        histories.restored = {renamed[actor]: asked for actor, asked in histories.restored.items() if actor in renamed}
        histories.started = set(graph.ids)  # no source waits a second time
        super().__init__(graph, disks, earlier, histories, names)
        self._stopped = set(rename(earlier._stopped))
        self._continued = {instance for instance in disks if renamed.get(instance.actor) == instance.actor}
        for producer, log in earlier.streams:
            if log == PUBLIC and renamed.get(producer.actor) == producer.actor:
                stream = self._take_over(producer, log)
                if stream.frontier is not None and not _keeps_frontier(graph.actors[producer.actor]):
                    stream.frontier = 0
        self.on_run(names)


class RestoreChecker(ContinuingChecker):
    """Begins where `earlier`, the checker of the run that the snapshot was taken of, was with these `stores`."""

    def __init__(self, disks, earlier, histories, names, stores):
        histories.rescaled = set(earlier.histories.rescaled)
        histories.started = set(stores)
        super().__init__(earlier._graph, disks, earlier, histories, names)
        self._continued = set(earlier._continued)
        checkpoints = {instance: Checkpoint.load(store) for instance, store in stores.items()}
        for producer, checkpoint in checkpoints.items():
            for log, end in checkpoint.writer.log_ends.items():
                self._take_over(producer, log, end.number - earlier.streams[producer, log].skipped)
            if checkpoint.stopped_early:
                self._stopped.add(producer)
        for reader, checkpoint in checkpoints.items():
            for producer, log, position in _positions(reader, checkpoint):
                self.streams[producer, log].read[reader] = position.number
        self.on_run(names)


def asked_notifications(histories):
    """Return, by actor, all the notifications that have been asked for. A snapshot holds some of them."""
    asked = defaultdict(set, {actor: set(requests) for actor, requests in histories.restored.items()})
    for instance, history in histories.items():
        asked[instance.actor] |= history.asked
    return dict(asked)


def entries_at_rest(checker):
    """Return how many entries the instances have sent each other. Raise `Violation` if any is still on its way."""
    streams = [stream for stream in checker.streams.values() if stream.read]
    for stream in streams:
        for reader, read in stream.read.items():
            if read < len(stream.contents) and reader not in checker._stopped:
                raise Violation(f"not at rest: the run has stopped, and {reader} lacks entry {read + 1} of {stream}")
    return sum(len(stream.contents) for stream in streams)


def check_cut(checker, stores):
    """Raise `Violation` unless a kill of all nodes could have left these stores."""
    checkpoints = {instance: Checkpoint.load(store) for instance, store in stores.items()}
    for instance, checkpoint in checkpoints.items():
        if checkpoint is None:
            raise Violation(f"the snapshot holds no commit of {instance}")
    for instance, checkpoint in checkpoints.items():
        for log, end in checkpoint.writer.log_ends.items():
            stream = checker.streams.get((instance, log))
            entries = end.number - (stream.skipped if stream else 0)
            if entries and not (stream and [*map(chain_hash, stream.contents[entries - 1 : entries])] == [end.chain]):
                raise Violation(f"the snapshot holds entry {entries} of {log} of {instance}, which is not durable")
        for producer, log, position in _positions(instance, checkpoint):
            end = checkpoints[producer].writer.log_ends.get(log)
            if position.number > (end.number if end else 0):
                raise Violation(f"torn snapshot: {instance} has taken an entry that {producer} has not made")
            if (
                position.number
                and not checkpoint.stopped_early
                and position.chain != chain_hash(checker.streams[producer, log].contents[position.number - 1])
            ):
                raise Violation(f"torn snapshot: {instance} has taken another entry {position.number} of {producer}")
    for (producer, log), stream in checker.streams.items():
        end = checkpoints[producer].writer.log_ends.get(log) if producer in checkpoints else None
        for reader in stream.read if end else ():
            own = checkpoints[reader]
            read = (own.progress_position(producer) if log == PROGRESS else own.position(producer)).number
            if read < end.number and stores[producer].get(log.key(read + 1)) is None and not own.stopped_early:
                raise Violation(f"torn snapshot: {reader} lacks entry {read + 1} of {stream}, which is deleted")


def _keeps_frontier(spec):
    """A step that only passes records on may be fed by earlier epochs in a new edition, and a loop counts anew."""
    return spec.traits.follows_progress and not spec.loops


def _positions(reader, checkpoint):
    yield from ((producer, LogId.of(reader), position) for producer, position in checkpoint.positions.items())
    yield from ((member, PROGRESS, position) for member, position in checkpoint.progress_positions.items())
