"""What a window actor remembers of a key for a while after its windows have closed."""

import heapq
from itertools import count
from typing import Any

from iceflow.model.tags import Tag
from iceflow.state.actor_state import State


class KeyMarks:
    """A durable number for each key, such as a time or an epoch, which is forgotten once a rising bound passes it."""

    def __init__(self, state: State, name: str) -> None:
        self._state, self._name, self._order = state, name, count()
        self._heap = [
            (mark, next(self._order), key, scope)
            for scope in state.tags(name)
            for key, mark in state.by_key(name, tag=scope).peek_items()
        ]
        heapq.heapify(self._heap)

    def get(self, key: Any, scope: Tag, default: int) -> int:
        mark: int = self._state.by_key(self._name, tag=scope).peek(key, default) if self._heap else default
        return mark

    def set(self, key: Any, scope: Tag, mark: int) -> None:
        marks = self._state.by_key(self._name, tag=scope)
        if marks.peek(key) != mark:
            marks[key] = mark
            heapq.heappush(self._heap, (mark, next(self._order), key, scope))

    def forget_up_to(self, bound: int) -> None:
        while self._heap and self._heap[0][0] <= bound:
            mark, _, key, scope = heapq.heappop(self._heap)
            marks = self._state.by_key(self._name, tag=scope)
            if marks.peek(key) == mark:
                del marks[key]
