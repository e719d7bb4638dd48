"""Choosing the values of a dict that are saved as patches: those that are large, and change a little at a time."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from iceflow.codec.records import pack
from iceflow.state.containers.snapshots import (
    LARGE_BYTES,
    NoPatch,
    ValueSnapshot,
    can_snapshot,
    check_patchable_keys,
    snapshot_of,
)

# A value gets a snapshot after this many whole writes, and then after every 16th. So one that is written only once
# costs nothing more, and one that no patch suits costs little more.
_FIRST_TRIES, _TRY_EVERY = (2, 4, 8), 16


class LargeValues:
    """The snapshots of one dict's large values. Each shows its value as a restart would load it."""

    def __init__(self) -> None:
        self._snapshots: dict[Any, ValueSnapshot] = {}
        self._written_bytes: dict[Any, int] = {}  # of each of those values, and of its patches since
        self._whole_writes: dict[Any, int] = {}

    def __bool__(self) -> bool:
        return bool(self._snapshots)

    def note_written(self, entries: Iterable[tuple[Any, Any]]) -> None:
        """Note that these entries have just been saved."""
        for key, value in entries:
            if key in self._snapshots or not can_snapshot(type(value)):
                continue
            writes = self._whole_writes[key] = self._whole_writes.get(key, 0) + 1
            if (writes in _FIRST_TRIES or not writes % _TRY_EVERY) and (size := len(pack(value))) >= LARGE_BYTES:
                with suppress(NoPatch):
                    check_patchable_keys([key])
                    self._snapshots[key], self._written_bytes[key] = snapshot_of(value), size

    def patches(self, assigned: dict[Any, Any], deleted: Collection[Any]) -> dict[Any, bytes]:
        """Return the encoded patches that save some of the assigned entries. The others must be written whole."""
        for key in deleted:
            self._forget(key)
            self._whole_writes.pop(key, None)
        patches = {}
        for key in filter(self._snapshots.__contains__, assigned) if self._snapshots else ():
            with suppress(NoPatch):
                patch = pack(self._snapshots[key].patch_to(assigned[key]))
                if 4 * len(patch) < 3 * self._written_bytes[key]:
                    patches[key] = patch
                    self._written_bytes[key] += len(patch)
                    continue
            self._forget(key)
        return patches

    def catch_up(self, entries: dict[Any, Any]) -> None:
        """Note that the whole dict is being written, whatever has happened to it."""
        self._whole_writes = {key: writes for key, writes in self._whole_writes.items() if key in entries}
        for key, snapshot in list(self._snapshots.items()):
            try:
                snapshot.patch_to(dict.get(entries, key))
            except NoPatch:
                self._forget(key)

    def _forget(self, key: Any) -> None:
        if self._snapshots.pop(key, None) is not None:
            del self._written_bytes[key]
