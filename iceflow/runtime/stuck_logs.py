"""What an instance does about a log whose next entry is known to exist, and does not come."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

from iceflow.model.errors import OutdatedStore, StoreError
from iceflow.model.graph import InstanceId
from iceflow.net.clock import Alarm
from iceflow.net.fetching.packets import PacketFetcher
from iceflow.stream.consuming.log_reader import LogReader
from iceflow.stream.protocol.head import Head, ask_head
from iceflow.stream.protocol.names import MANIFEST_LOG, LogKind
from iceflow.stream.protocol.run_network import RunNetwork

_LOOK_SECONDS = 1.0
_LOOKS_BETWEEN_QUESTIONS = 5

_Log: TypeAlias = tuple[InstanceId, LogKind]


class StuckLogs:
    """First fetches such entries by name, in case envelopes do not get through. Then asks the producer about them.

    If this instance's store was replaced by an older copy, the producer may have deleted the entry on an
    acknowledgement which the copy knows nothing of. The instance would then wait for ever.
    """

    def __init__(
        self,
        network: RunNetwork,
        instance: InstanceId,
        starved_readers: Callable[[], Mapping[_Log, LogReader[Any]]],
        on_error: Callable[[StoreError], None],
    ) -> None:
        self._network = network
        self._id = instance
        self._starved_readers = starved_readers
        self._on_error = on_error
        self._looks: dict[tuple[_Log, int], int] = {}  # how often each log has been seen starved at its position
        self._questions: dict[_Log, PacketFetcher] = {}
        self._alarm = Alarm(network.clock, self._look)
        self._alarm.within(_LOOK_SECONDS)

    def close(self) -> None:
        self._alarm.cancel()
        for question in self._questions.values():
            question.cancel()

    def _look(self) -> None:
        self._alarm.within(_LOOK_SECONDS)
        before, self._looks, starved = self._looks, {}, self._starved_readers()
        for log in [log for log in self._questions if log not in starved]:
            self._questions.pop(log).cancel()
        for log, reader in starved.items():
            looks = self._looks[log, reader.position] = before.get((log, reader.position), 0) + 1
            if looks > 1:
                reader.fetch_known()
            if looks % _LOOKS_BETWEEN_QUESTIONS == 0 and log[0] in self._network.hosts:
                if log in self._questions:
                    self._questions[log].cancel()
                self._questions[log] = ask_head(self._network, log[0], partial(self._on_head, *log, reader))

    def _on_head(self, producer: InstanceId, log: LogKind, reader: LogReader[Any], head: Head) -> None:
        first = head.consumers.get(str(self._id), [0])[0] if log == MANIFEST_LOG else head.progress
        if head.run == self._network.names.run and first > reader.position + 1:
            entry = "manifest" if log == MANIFEST_LOG else "progress entry"
            self._on_error(
                OutdatedStore(
                    f"the store of {self._id} ends at {entry} {reader.position} of {producer}, but it has acknowledged "
                    f"{entry} {first - 1}: it is an older copy. Put the current one back, or start afresh"
                )
            )
