"""One instance's durable commits: an ordered map of bytes that changes only by whole batches.

Only the names in `__all__` are public. The modules are internal.
"""

from iceflow.store.batch import Store as Store
from iceflow.store.batch import WriteBatch
from iceflow.store.directory import StateDirectory as StateDirectory
from iceflow.store.memory import MemoryStore as MemoryStore
from iceflow.store.sqlite import open_store as open_store

Batch = WriteBatch  # its public name

__all__ = ["Batch"]
