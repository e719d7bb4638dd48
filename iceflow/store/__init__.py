"""One instance's durable commits: an ordered map of bytes that changes only by whole batches."""

from iceflow.store.batch import Batch, Store
from iceflow.store.directory import StateDirectory
from iceflow.store.memory import MemoryStore
from iceflow.store.sqlite import open_store

__all__ = ["Batch", "MemoryStore", "StateDirectory", "Store", "open_store"]
