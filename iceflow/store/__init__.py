"""Durable storage for one instance: an ordered map from bytes to bytes, which changes only by atomic batches.

`batch` has the interface, and `journaled` and `memory` implement it. The parts of a store on disk are `journaling`
and `sqlite`, and `pinning` keeps a store's contents of one moment. `directory` manages the state directory that holds a
node's stores, `layout` says what lies where in it, and `disk` has helpers for files.

Only the names in `__all__` are public. The modules are internal.
"""

from iceflow.store.batch import Store as Store
from iceflow.store.batch import WriteBatch
from iceflow.store.directory import StateDirectory as StateDirectory
from iceflow.store.journaled import open_store as open_store
from iceflow.store.memory import MemoryStore as MemoryStore

Batch = WriteBatch  # its public name

__all__ = ["Batch"]
