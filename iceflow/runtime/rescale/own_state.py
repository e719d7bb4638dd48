"""`MovesOwnState`: an actor whose state belongs to keys, but is not stored key by key."""

from collections.abc import Iterator, Sequence
from typing import Any

from iceflow.runtime.actors.actor import BatchActor


class MovesOwnState(BatchActor):
    """Divides its state itself in a rescale. The names of that state must begin with "iceflow.", or if it
    has cells under keys, with `OWN_CELLS`.

    An owner is given as an index, which is its instance's number less one. The instance's input stands still, in epochs
    and in event time, until all state has moved. Its `on_start` then runs again, and must set the timers that it needs.
    """

    def take_out(self, owners: Sequence[int], own_index: int) -> Iterator[dict[int, list[Any]]]:
        """Remove the state of the key groups that leave, a part at a time, and yield it as records by new owner.

        Between two yields there may be a commit, a crash, and callbacks for the keys that stay.
        """
        raise NotImplementedError

    def put_in(self, part: Any) -> None:
        """Add a record that another instance has taken out."""
        raise NotImplementedError
