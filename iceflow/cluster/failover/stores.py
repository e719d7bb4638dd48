"""Making the store of an instance that is rebuilt, and fitting the stores of its consumers to that.

The lost store may have published entries that nobody has read, and caches may hold them. So the new one numbers its
logs and objects on from far ahead, and its consumers skip to there.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from iceflow.cluster.plan.owners import Rebuild
from iceflow.model.graph import Graph, InstanceId
from iceflow.runtime.flow_control import budgets
from iceflow.runtime.progress.watermarks import SavedWatermarks
from iceflow.runtime.rescale.state import RescaleState
from iceflow.runtime.turn.checkpoint import Checkpoint, Position
from iceflow.store import Store
from iceflow.store.batch import WriteBatch
from iceflow.stream.producing.layout import PUBLIC, LogId
from iceflow.stream.producing.writer import OBJECT_BYTES, LogEnd, SavedWriter, Writer
from iceflow.stream.protocol.manifest import StreamProgress
from iceflow.stream.protocol.run_network import RunNetwork


def is_rebuilt(store: Store, rebuild: Rebuild) -> bool:
    checkpoint = Checkpoint.load(store)
    return checkpoint is not None and checkpoint.writer is not None and checkpoint.writer.first_number == rebuild.number


def rebuild_store(store: Store, network: RunNetwork, graph: Graph, instance: InstanceId, rebuild: Rebuild) -> None:
    """Write the first commit into an empty store."""
    number, writes, rescaling = rebuild.number, WriteBatch(), RescaleState(rebuild.counts, rebuild.settled)
    ends = {LogId.of(consumer): LogEnd(number, b"", progress) for consumer, progress in rebuild.consumers.items()}
    saved = SavedWriter({}, ends | {PUBLIC: LogEnd(number)}, rebuild.records_out, first_number=number)
    writer = Writer(network.names, instance, saved, OBJECT_BYTES, None)
    if rebuild.is_finished:
        logs = map(LogId.of, budgets.open_streams(graph, instance, rescaling))
        writer.seal(dict.fromkeys(logs, StreamProgress(None)), writes, rebuild.records_out, network.clock.wall())
    Checkpoint(
        positions=rebuild.positions,
        input_epoch=rebuild.epoch,
        held=None if rebuild.is_finished or graph.edges_into(instance.actor) else (rebuild.epoch, ()),
        frontier=None if rebuild.is_finished else rebuild.epoch,
        stopped_early=rebuild.is_finished,
        writer=writer.saved(),
        watermarks=SavedWatermarks(input=rebuild.watermark, output=rebuild.watermark),
        records_in=rebuild.records_in,
        records_out=rebuild.records_out,
        edition=network.names.edition,
        rescaling=rescaling,
    ).save(writes)
    store.commit(writes)


def skip_lost_entries(store: Store, numbers: Mapping[InstanceId, int]) -> None:
    """Move a consumer's positions in the logs of rebuilt producers to the entries with these numbers."""
    if not numbers or (checkpoint := Checkpoint.load(store)) is None:
        return
    behind = {p: before for p, number in numbers.items() if (before := checkpoint.position(p)).number < number}
    if behind:
        skipped = {p: Position(numbers[p], b"", before.frontier, before.watermark) for p, before in behind.items()}
        writes = WriteBatch()
        replace(checkpoint, positions=checkpoint.positions | skipped).save(writes)
        store.commit(writes)
