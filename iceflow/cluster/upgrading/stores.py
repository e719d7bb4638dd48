"""Taking an instance's store into a new edition of the graph, in one commit, when the instance is first opened.

The run was stopped, so nothing is on its way. The streams between instances simply begin anew, under new names. The
actor's own state, its timers and its notifications are not touched.
"""

from msgspec.structs import replace

from iceflow.cluster.plan.operations import Edition
from iceflow.model.errors import StoreError
from iceflow.model.graph import InstanceId, StateTraits
from iceflow.model.times import BEFORE_ALL
from iceflow.runtime.progress.watermarks import SavedWatermarks
from iceflow.runtime.rescale.state import RescaleState
from iceflow.runtime.turn.checkpoint import Checkpoint
from iceflow.store import Store
from iceflow.store.batch import WriteBatch
from iceflow.stream.producing.layout import LOGS, PUBLIC, STREAM_PREFIXES
from iceflow.stream.producing.writer import LogEnd
from iceflow.stream.protocol.names import first_number_of


def carry_store_over(store: Store, instance: InstanceId, edition: Edition, traits: StateTraits) -> None:
    checkpoint = Checkpoint.load(store)
    if checkpoint is None or checkpoint.edition == edition.number:
        return
    kept, writer, writes = edition.kept.get(instance.actor), checkpoint.writer, WriteBatch()
    has_backlog = any(not key.startswith(PUBLIC.prefix) for key, _ in store.scan(LOGS))
    if kept is None or writer is None or has_backlog or checkpoint.edition != edition.number - 1:
        raise StoreError(f"the store of {instance} is not as it was when the run stopped; put the current one back")
    writer = replace(writer, first_number=0)
    if kept.stored_name == instance.actor:  # readers outside the run go on where they were
        checkpoint.writer = replace(writer, log_ends={PUBLIC: writer.log_ends.get(PUBLIC, LogEnd())})
    else:  # another step may have published under this name
        checkpoint.writer = replace(writer, partitions={}, log_ends={PUBLIC: LogEnd(first_number_of(edition.number))})
        for prefix in STREAM_PREFIXES:
            writes.delete_prefix(prefix)
    checkpoint.edition, checkpoint.key_types = edition.number, {}
    checkpoint.positions, checkpoint.progress_positions, checkpoint.loop = {}, {}, None
    checkpoint.rescaling = RescaleState(settled=checkpoint.rescaling.settled)
    checkpoint.stopped_early |= checkpoint.finished  # so that its producers keep nothing for it
    watermarks = checkpoint.watermarks
    if not (traits.follows_progress or checkpoint.finished):  # it may now be fed by steps that are behind
        checkpoint.input_epoch, checkpoint.frontier, watermarks = 0, 0, SavedWatermarks()
    elif kept.at_rest.watermark == BEFORE_ALL:  # the times of its records may have got another meaning
        watermarks = replace(watermarks, input=BEFORE_ALL, output=BEFORE_ALL)
    old, outputs = checkpoint.watermarks, kept.outputs.items()
    checkpoint.watermarks = replace(
        watermarks,
        clocks={output: old.clocks[stored] for output, stored in outputs if stored in old.clocks},
        origins={output: old.origins[stored] for output, stored in outputs if stored in old.origins},
        places=dict.fromkeys(traits.places, max(old.places.values(), default=0)),  # they need only rise
    )
    checkpoint.save(writes)
    store.commit(writes)
