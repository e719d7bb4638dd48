"""`KeyStates`, the one state for each key that `stateful` and `process` keep, and `DROP`, which stands for none."""

from enum import Enum
from typing import Any

from iceflow.state.containers import StateDict

UNUSED: Any = object()


class Drop(Enum):
    """The type of `ice.DROP`. As an enum, it stays the same object when it is copied or sent to a worker process."""

    DROP = "drop"

    def __repr__(self) -> str:
        return "ice.DROP"


DROP = Drop.DROP


class KeyStates:
    """Keeps the states that a turn uses in a builtin dict, which is much quicker than one that tracks its changes.

    Look in `used` first, and `fetch` a state that is not there. Assign to `used`, and call `store` before each commit.
    """

    def __init__(self, stored: StateDict) -> None:
        self.used: dict[Any, Any] = {}
        self._stored = stored

    def __contains__(self, key: Any) -> bool:
        return self.used[key] is not DROP if key in self.used else key in self._stored

    def fetch(self, key: Any) -> Any:
        """Return the stored state, or `DROP`. It may then be changed in place."""
        state = self.used[key] = dict.get(self._stored, key, DROP)
        return state

    def store(self) -> None:
        if used := self.used:
            for key in [key for key, state in used.items() if state is DROP]:
                del used[key]
                self._stored.pop(key, None)
            self._stored.update(used)
            used.clear()
