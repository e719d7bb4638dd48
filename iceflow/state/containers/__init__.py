"""The set, the list and the dict that actors keep their state in. Each is a *cell*.

A cell tracks what has changed since it was last saved, so that a commit writes only those edits. It cannot see a value
being changed in place, so it counts a mutable value as changed as soon as it hands that value out. A cell whose saved
values are all immutable skips this.

- `cell`, `sets`, `lists`, `dicts`: the base, and the three kinds. `values` tells what is mutable.
- `edits`: the changes that are stored.
- `large_values`: a large value in a dict is saved as one of the `patches`. That comes from comparing it with one of the
  `snapshots`, with the help of `alignment`.
"""

from iceflow.state.containers.cell import Cell
from iceflow.state.containers.dicts import StateDict
from iceflow.state.containers.lists import StateList
from iceflow.state.containers.sets import StateSet

__all__ = ["Cell", "StateDict", "StateList", "StateSet"]
