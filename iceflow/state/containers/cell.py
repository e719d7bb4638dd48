"""`Cell`, the base of the containers that track their changes."""

from collections.abc import Callable, Iterable
from typing import Any, SupportsIndex

from iceflow.state.containers.edits import Edits


class Cell:
    """A container that tracks its changes. The members defined here are for the state package, and not for actors.

    A *slot* says where in a cell a value is. In a dict it is the key. In a list it is the position, but only until the
    next change, since positions shift. So `items_in` gives a list's values all the slot None, meaning "anywhere".
    """

    on_change: Callable[[Any, "Cell"], None]  # tells its table of the first change after each save
    table_key: Any
    clean = False  # it has not changed since it was saved
    rewrite = True  # the next save writes all of it, so it need not track its edits
    dropped = False  # it is no longer state; `rewrite` then stays true
    holds_mutables = False  # some saved value can be changed in place
    saved_length = 0

    def __iceflow_plain__(self) -> Any:
        """Return the contents as a builtin. It may be the cell's own storage, so read it at once, and only read it."""
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self.__iceflow_plain__())

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        plain = self.copy()
        return type(plain), (plain,)

    def copy(self) -> Any:
        raise NotImplementedError

    def unsaved_edits(self) -> Edits | None:
        """Return the edits since the last save, or None if edits cannot express them. `rewrite` must be false."""
        raise NotImplementedError

    def mark_saved(self) -> None:
        """Note that the contents have been saved, and track changes from here."""
        self.clean, self.rewrite, self.saved_length = True, False, len(self)

    def unsaved_slots(self) -> Iterable[Any] | None:
        """Return the slots whose values the next save writes, or None for all of them."""
        return None

    def values_in(self, slots: Iterable[Any] | None) -> Iterable[Any]:
        raise NotImplementedError

    def items_in(self, slots: Iterable[Any] | None) -> Iterable[tuple[Any, Any]]:
        """Return the values in these slots, each with the slot in which `values_at` will find it later."""
        return ((None, value) for value in self.values_in(slots))

    def values_at(self, slot: Any) -> Iterable[Any]:
        return self.values_in(None)

    def mark_slot_changed(self, slot: Any) -> None:
        """Have the next save write this slot, whose value has been changed in place."""
        self._mark_for_rewrite()

    def _mark_changed(self) -> None:
        if self.clean:
            self.clean = False
            self.on_change(self.table_key, self)

    def _mark_for_rewrite(self) -> None:
        self.rewrite = True
        self._mark_changed()
