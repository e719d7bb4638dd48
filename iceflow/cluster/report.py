"""The one shape of `--report` and `status --json`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from iceflow.model.errors import Malformed
from iceflow.model.graph import InstanceId
from iceflow.model.messages import fits, read_message
from iceflow.net.endpoint import Endpoint
from iceflow.net.name import generic
from iceflow.net.segmented import AskDocument
from iceflow.net.signing import Trust
from iceflow.stream.names import RunNames

COUNTS = ("records_in", "records_out", "bytes_fetched", "bytes_served", "backlog_bytes")


class Survey:
    """Asks nodes for their status. `done` is called if all of them answer."""

    def __init__(
        self,
        endpoint: Endpoint,
        trust: Trust,
        names: RunNames,
        nodes: Sequence[str],
        done: Callable[[None], None] = lambda _: None,
    ) -> None:
        self.statuses: dict[str, dict[str, Any] | None] = dict.fromkeys(nodes)
        self._done = done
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
        for ask in self._asking:
            ask.cancel()

    def _on_status(self, node: str, content: bytes) -> None:
        status = read_message(content, pid=int, instances=[dict], drops={str: int})
        shapes = {"actor": str, "instance": int, "done": bool} | dict.fromkeys(COUNTS, int)
        if not all(fits(row.get(key), shape) for row in status["instances"] for key, shape in shapes.items()):
            raise Malformed("a status without its counts")
        self.statuses[node] = status
        if all(self.statuses.values()):
            self._done(None)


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
