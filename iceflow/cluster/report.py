"""The one shape of `--report` and `status --json`."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from iceflow.model.errors import Malformed
from iceflow.model.graph import InstanceId
from iceflow.model.messages import fits, read_message
from iceflow.net.clock import Alarm
from iceflow.net.endpoint import Endpoint
from iceflow.net.name import generic
from iceflow.net.segmented import AskDocument
from iceflow.net.signing import Trust
from iceflow.stream.names import RunNames

Statuses: TypeAlias = dict[str, dict[str, Any] | None]

COUNTS = ("records_in", "records_out", "bytes_fetched", "bytes_served", "backlog_bytes")

ANSWER_SECONDS = 2.0  # a node that takes longer counts as not alive


class Survey:
    """Asks nodes for their status. `done` gets them when all have answered, or with gaps when the time is up."""

    def __init__(
        self,
        endpoint: Endpoint,
        trust: Trust,
        names: RunNames,
        nodes: Sequence[str],
        done: Callable[[Statuses], None],
        seconds: float = ANSWER_SECONDS,
    ) -> None:
        self.statuses: Statuses = dict.fromkeys(nodes)
        self._done = done
        self._deadline = Alarm(endpoint.clock, self._finish)
        self._deadline.within(seconds if nodes else 0)
        self._asking = [
            AskDocument(
                endpoint,
                trust,
                names.status(node) + generic(endpoint.random.randbytes(8)),
                partial(self._on_status, node),
                hint=names.hint(node),
                speaker=node,
            )
            for node in nodes
        ]

    def cancel(self) -> None:
        self._deadline.cancel()
        for ask in self._asking:
            ask.cancel()

    def _finish(self) -> None:
        self.cancel()
        self._done(self.statuses)

    def _on_status(self, node: str, content: bytes) -> None:
        status = read_message(content, pid=int, instances=[dict], drops={str: int})
        shapes = {"actor": str, "instance": int, "done": bool} | dict.fromkeys(COUNTS, int)
        if not all(fits(row.get(key), shape) for row in status["instances"] for key, shape in shapes.items()):
            raise Malformed("a status without its counts")
        try:
            json.dumps(status)
        except (TypeError, RecursionError):
            raise Malformed("a status that JSON cannot hold") from None
        self.statuses[node] = status
        if all(self.statuses.values()):
            self._deadline.within(0)


def make_report(
    app: str,
    hosts: Mapping[InstanceId, str | None],
    statuses: Mapping[str, Mapping[str, Any] | None],
    finished: Iterable[InstanceId] = (),
) -> dict[str, Any]:
    """`statuses` has each node's `Node.status`, or None for one that did not answer; its instances count zeros."""
    ended = set(finished)
    told = {
        (node, row["actor"], row["instance"]): {key: value for key, value in row.items() if key != "actor"}
        for node, status in statuses.items()
        for row in (status["instances"] if status else ())
    }
    actors: dict[str, Any] = {}
    for instance, node in hosts.items():
        row: dict[str, Any] = {"instance": instance.number, "node": node, **dict.fromkeys(COUNTS, 0)}
        row |= {"done": instance in ended, "counters": {}} | told.get((node or "", *instance), {})
        actors.setdefault(instance.actor, {"instances": []})["instances"].append(row)
    nodes = {
        node: {"pid": status and status["pid"], "alive": bool(status), "drops": status["drops"] if status else {}}
        for node, status in statuses.items()
    }
    done = all(row["done"] for actor in actors.values() for row in actor["instances"])
    return {"app": app, "done": done, "nodes": nodes, "actors": actors}
