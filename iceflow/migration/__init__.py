"""Converting stored state of an earlier format, once, when it is opened. The engine knows only today's format.

Each store is converted in one commit, so a crash leaves it whole in either the old format or the new one. The code
for an old format is imported only when such a store is met.

Internal: it may change in any release.
"""

from pathlib import Path

from iceflow.model.graph import InstanceId
from iceflow.runtime.actors.program import Program
from iceflow.store import Store

FORMAT_1_CHECKPOINT = b"m"  # only an instance's store of format 1 has this row


def migrate_instance_store(store: Store, program: Program, instance: InstanceId, directory: Path | None) -> None:
    if store.get(FORMAT_1_CHECKPOINT) is not None:
        from iceflow.migration.format_1.instances import convert

        store.commit(convert(store, FORMAT_1_CHECKPOINT, program, instance, directory))
