from iceflow.state.actor_state import State
from iceflow.store import MemoryStore
from iceflow.store.batch import WriteBatch


class Rig:
    """A `State` on a store in memory."""

    def __init__(self):
        self.store = MemoryStore()
        self.state = State(self.store)

    def commit(self):
        batch = WriteBatch()
        self.state.save(batch)
        self.store.commit(batch)
        return batch

    def reloaded(self):
        """Commit, and return what a restart would load. The running state stays in use."""
        self.commit()
        return State(self.store)

    def restart(self):
        self.state = self.reloaded()
        return self.state

    def stored_bytes(self):
        return sum(len(key) + len(value) for key, value in self.store.scan(b""))
