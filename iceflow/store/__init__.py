"""Durable storage for one instance: an ordered map from bytes to bytes, which changes only by atomic batches.

`batch` has the interface, and `sqlite` and `memory` implement it. `directory` manages the state directory that holds a
node's stores. The other modules guard what is on disk.

Only the names in `__all__` are public. The modules are internal.
"""

from iceflow.store.batch import Store as Store
from iceflow.store.batch import WriteBatch
from iceflow.store.directory import StateDirectory as StateDirectory
from iceflow.store.memory import MemoryStore as MemoryStore
from iceflow.store.sqlite import open_store as open_store

Batch = WriteBatch  # its public name

__all__ = ["Batch"]
