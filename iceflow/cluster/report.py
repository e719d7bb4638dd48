"""The one shape of `--report` and `status --json`."""

import json
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from iceflow.cluster.flowgraph.document import GraphOutline
from iceflow.cluster.plan.plan import Owner, Plan
from iceflow.codec.messages import fits, read_message
from iceflow.model.errors import Malformed
from iceflow.model.graph import Graph, InstanceId
from iceflow.monitor.health import problems_of, unplaced_steps
from iceflow.net.clock import Alarm
from iceflow.net.fetching.documents import DocumentFetcher
from iceflow.net.packets.name import generic
from iceflow.net.security.signing import Trust
from iceflow.net.transport.endpoint import Endpoint
from iceflow.runtime.actors.problems import LossRow
from iceflow.stream.protocol.names import RunNames

Statuses: TypeAlias = dict[str, dict[str, Any] | None]

COUNTS = ("records_in", "records_out", "bytes_fetched", "bytes_served", "backlog_bytes")

ANSWER_SECONDS = 2.0  # a node that takes longer counts as not alive

_OTHER: dict[str, Any] = {"actor": str, "instance": int}
_ROW = _OTHER | dict.fromkeys(COUNTS, int) | {"done": bool, "counters": dict, "frontier": int | None}
_ROW |= {"seconds": {str: float}, "cpu_seconds": float | None, "process_cpu_seconds": float | None}
_ROW |= {"inputs": [dict], "outputs": [dict]}
_INPUT = _OTHER | dict.fromkeys(("records", "bytes", "retries", "receive_window", "held_bytes", "behind"), int)
_INPUT |= {"round_trip": float, "trouble": str | None}
_OUTPUT = _OTHER | dict.fromkeys(("records", "backlog_records", "backlog_bytes", "limit_bytes"), int)
_OUTPUT |= {"limit_records": int | None, "full": bool}
_PROBLEM = {"kind": str, "step": str | None, "message": str}
_NOT_IN_ROWS = ("actor", "process_cpu_seconds", "problems", "losses")  # the report has these elsewhere


def _has(fields: Mapping[str, Any], shapes: Mapping[str, Any]) -> bool:
    return all(key in fields and fits(fields[key], shape) for key, shape in shapes.items())


def _has_valid_problems(teller: Mapping[str, Any]) -> bool:
    """The fields are optional, since a node of release 0.1.0 sends neither."""
    problems = teller.get("problems", [])
    return (
        fits(problems, [dict])
        and all(_has(problem, _PROBLEM) for problem in problems)
        and fits(teller.get("losses", []), [(str, str, int, str)])
    )


def _is_row(row: Mapping[str, Any]) -> bool:
    return (
        _has(row, _ROW)
        and all(type(count) in (int, float) for count in row["counters"].values())
        and row["seconds"].keys() == {"busy", "blocked", "starved"}
        and all(_has(end, _INPUT) for end in row["inputs"])
        and all(_has(end, _OUTPUT) for end in row["outputs"])
        and all(fits(end.get("idle_seconds", 0.0), float) for end in row["inputs"])
        and all(fits(end.get("unacknowledged_seconds", 0.0), float) for end in row["outputs"])
    )


def mark_of(actor: str) -> bytes:
    return zlib.crc32(actor.encode()).to_bytes(4)


def asked_about(question: bytes, actors: Iterable[str]) -> list[str]:
    """The actors that the question of a `Survey` names. It starts with 8 random bytes."""
    marks = {question[at : at + 4] for at in range(8, len(question), 4)}
    return [actor for actor in actors if mark_of(actor) in marks]


class Survey:
    """Asks nodes for their status. `done` gets them when all have answered, or with gaps when the time is up.

    Each also says which of the `actors` it could not run, and why.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        trust: Trust,
        names: RunNames,
        nodes: Sequence[str],
        done: Callable[[Statuses], None],
        seconds: float = ANSWER_SECONDS,
        actors: Sequence[str] = (),
    ) -> None:
        self.statuses: Statuses = dict.fromkeys(nodes)
        self._done = done
        self._deadline = Alarm(endpoint.clock, self._finish)
        self._deadline.within(seconds if nodes else 0)
        self._asking = [
            DocumentFetcher(
                endpoint,
                trust,
                names.status(node) + generic(endpoint.random.randbytes(8) + b"".join(map(mark_of, actors))),
                partial(self._on_status, node),
                hint=names.hint(node),
                signed_by=node,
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
        status = read_message(content, pid=int, instances=[dict], drops={str: int}, unable={str: str}, clock=float)
        if not all(map(_is_row, status["instances"])):
            raise Malformed("a status without its counts")
        if not all(map(_has_valid_problems, (status, *status["instances"]))):
            raise Malformed("a status with a bad list of problems")
        try:
            json.dumps(status, allow_nan=False)
        except (TypeError, ValueError, RecursionError):
            raise Malformed("a status that JSON cannot hold") from None
        self.statuses[node] = status
        if all(self.statuses.values()):
            self._deadline.within(0)


def assumed_plan(graph: Graph, hosts: Mapping[InstanceId, str]) -> Plan:
    """A stand-in for the plan, for those who have started the nodes and have yet to hear from them."""
    return replace(Plan.first(graph), owners={instance: Owner(node, "") for instance, node in hosts.items()})


def make_report(
    app: str,
    run: GraphOutline,
    plan: Plan,
    statuses: Mapping[str, Mapping[str, Any] | None],
    finished: Iterable[InstanceId] = (),
    drained: Collection[str] = (),
    final_losses: Mapping[InstanceId, Sequence[LossRow]] | None = None,
    *,
    self_placing: bool = False,
) -> dict[str, Any]:
    """`statuses` has each node's `Node.status`, or None for one that did not answer; its instances count zeros.

    A run that is `self_placing` has all its nodes, so an instance without one is only starting.
    """
    ended, at_work = set(finished), dict.fromkeys(plan.ids)
    told = {
        (node, row["actor"], row["instance"]): {k: v for k, v in row.items() if k not in _NOT_IN_ROWS}
        for node, status in statuses.items()
        for row in (status["instances"] if status else ())
    }
    actors: dict[str, Any] = {name: {"instances": [], "retired": []} for name in run.actors | dict(plan.counts)}
    for instance in {**at_work, **dict(sorted(plan.owners.items()))}:
        node = plan.owners[instance].node if instance in plan.owners else None
        row: dict[str, Any] = {"instance": instance.number, "node": node, **dict.fromkeys(COUNTS, 0)}
        row |= {"done": instance in ended, "counters": {}} | told.get((node or "", *instance), {})
        actors[instance.actor]["instances" if instance in at_work else "retired"].append(row)
    nodes = {
        node: {
            "pid": status and status["pid"],
            "alive": bool(status),
            "drained": node in drained,
            "clock": status and status["clock"],
            "cpu_seconds": status and next((row.get("process_cpu_seconds") for row in status["instances"]), None),
            "drops": status["drops"] if status else {},
        }
        for node, status in statuses.items()
    }
    done = all(row["done"] for actor in actors.values() for row in actor["instances"])
    change = plan.rescale and {"actor": plan.rescale.actor, "from": plan.rescale.old, "to": plan.rescale.new}
    report = {"app": app, "done": done, "nodes": nodes, "actors": actors, "edges": run.edges, "rescaling": change}
    unplaced = [] if self_placing else unplaced_steps(report)
    return report | {"problems": unplaced + problems_of(report, statuses, final_losses or {})}
