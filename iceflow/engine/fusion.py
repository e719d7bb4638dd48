"""Running the stateless steps that are fused into an actor."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from iceflow.engine.failure import StepError
from iceflow.engine.program import Combine, Transform
from iceflow.model.keys import check_keys, keys_of
from iceflow.model.tags import Tag

_COMBINED_KEYS = 200_000  # full: what has been combined so far is sent on


class Fusion:
    """Passes what is sent on an output through the steps that hang on it, and gives `emit` every output's records."""

    def __init__(
        self,
        steps: Sequence[Transform | Combine],
        emit: Callable[[str, list[Any], Tag], None],
        wait_for: Callable[[Awaitable[Any]], Any],
    ) -> None:
        self._emit = emit
        self._wait_for = wait_for
        self._steps: dict[str, list[Transform | Combine]] = {}
        for step in steps:
            self._steps.setdefault(step.source, []).append(step)
        self._combined: dict[tuple[str, Tag], dict[Any, Any]] = {}

    def send(self, port: str, records: list[Any], tag: Tag) -> None:
        self._emit(port, records, tag)
        for step in self._steps.get(port, ()):
            if isinstance(step, Combine):
                self._combine(step, records, tag)
                continue
            size = step.batch or len(records)
            for at in range(0, len(records), size):
                try:
                    results = step.apply(records[at : at + size], tag)
                    made: list[Any] = results if isinstance(results, list) else self._wait_for(results)
                except BaseException as error:
                    raise StepError(step.step, error) from None
                if made:
                    self.send(step.to, made, tag)

    def flush(self) -> None:
        while self._combined:
            self._release(next(iter(self._combined)))

    def _combine(self, step: Combine, records: list[Any], tag: Tag) -> None:
        values = self._combined.setdefault((step.to, tag), {})
        merge = step.merge
        try:
            if type(records[0]) is not tuple:  # a str of two characters would unpack as well
                keys_of(records)
            try:
                for key, value in records:
                    values[key] = merge(values[key], value) if key in values else value
            except (TypeError, ValueError):
                check_keys(keys_of(records))  # says it better, if the fault is in the records
                raise
        except BaseException as error:
            raise StepError(step.step, error) from None
        if len(values) >= _COMBINED_KEYS:
            self._release((step.to, tag))

    def _release(self, slot: tuple[str, Tag]) -> None:
        self.send(slot[0], list(self._combined.pop(slot).items()), slot[1])
