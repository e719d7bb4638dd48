"""Converting open windows from format 1, in which all of a window step's state was kept by key.

Each key had a dict "open", from a window's start to its end, epoch and value, and for `gather` a list "values" of
events. In a rescale a key's state travels in pieces, so each piece is converted without regard to the others.
"""

from iceflow.model.tags import Tag
from iceflow.operators.windows.actors import CHUNKS, WINDOWS, TimeWindows, WindowGather
from iceflow.operators.windows.functions import NO_ACCUMULATOR
from iceflow.operators.windows.open_windows.fixed import FixedWindows, GatheringFixedWindows
from iceflow.operators.windows.open_windows.values import GatheredValues
from iceflow.operators.windows.shapes import SlidingAssigner
from iceflow.runtime.timers.holds import HeldEpochs
from iceflow.state.actor_state import State


def convert_windows(actor: TimeWindows, state: State) -> bool:
    """Convert what `state` holds in format 1, and return whether there was any."""
    assigner, has_any = actor.assigner, False
    for scope in state.tags("open"):
        table, fixed = state.by_subkey(WINDOWS, tag=scope), _fixed_windows(actor, state, scope)
        for key in state.keys("open", scope):
            windows, has_any = dict(state.as_dict("open", key=key, tag=scope).peek_items()), True
            state.drop("open", key=key, tag=scope)
            if actor.are_fixed:
                for window in windows.values():
                    fixed.put_in(key, *window)
            elif isinstance(assigner, SlidingAssigner):  # each window becomes a pane that is part of no other
                table.update({(key, (end, end)): (epoch, value) for end, epoch, value in windows.values()})
            else:
                table.update({(key, start): window for start, window in windows.items()})
    for scope in state.tags("values"):
        values, fixed = GatheredValues(state.by_subkey(CHUNKS, tag=scope)), _fixed_windows(actor, state, scope)
        for key in state.keys("values", scope):
            events, has_any = list(state.as_list("values", key=key, tag=scope).peek_items()), True
            state.drop("values", key=key, tag=scope)
            records, spans = [(key, event) for event in events], assigner.spans_of([time for time, _ in events])
            if actor.are_fixed:
                fixed.add(records, spans, 0)
            else:
                values.add_all(assigner, records, spans)
    return has_any


def _fixed_windows(actor: TimeWindows, state: State, scope: Tag) -> FixedWindows:
    if isinstance(actor, WindowGather):
        return GatheringFixedWindows(state, scope, HeldEpochs(), actor.assigner)
    return FixedWindows(state, scope, HeldEpochs(), actor.assigner, NO_ACCUMULATOR)
