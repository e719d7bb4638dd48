"""Combining the plan and the nodes' statuses into the report that `--report` and `iceflow status --json` write."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from iceflow.cluster.flowgraph.document import Flowgraph, GraphOutline
from iceflow.cluster.plan.plan import Owner, Plan
from iceflow.model.graph import Graph, InstanceId
from iceflow.monitor.health import problems_of, unplaced_steps

COUNTS = ("records_in", "records_out", "bytes_fetched", "bytes_served", "backlog_bytes")

_SHOWN_ELSEWHERE = ("actor", "process_cpu_seconds", "problems", "losses")  # left out of the report's instance rows


def assumed_plan(graph: Graph, hosts: Mapping[InstanceId, str]) -> Plan:
    """Return a stand-in for the plan, for a program that has started the nodes and has not heard from them yet."""
    return replace(Plan.first(graph), owners={instance: Owner(node, "") for instance, node in hosts.items()})


def make_report(
    app: str,
    outline: GraphOutline,
    plan: Plan,
    statuses: Mapping[str, Mapping[str, Any] | None],
    flowgraph: Flowgraph | None = None,
    drained: Collection[str] = (),
    *,
    self_placing: bool = False,
) -> dict[str, Any]:
    """Build a report. The instances of a node whose status is None have counts of zero.

    The `flowgraph` tells which of those instances have finished, and what they lost. A `self_placing` run starts all
    its nodes itself, so an instance without a node is about to get one, and is not reported as a problem.
    """
    active = dict.fromkeys(plan.ids)
    finished = active.keys() - plan.unfinished(flowgraph) if flowgraph else set()
    reported = {
        (node, row["actor"], row["instance"]): {k: v for k, v in row.items() if k not in _SHOWN_ELSEWHERE}
        for node, status in statuses.items()
        for row in (status["instances"] if status else ())
    }
    actors: dict[str, Any] = {name: {"instances": [], "retired": []} for name in outline.actors | dict(plan.counts)}
    for instance in {**active, **dict(sorted(plan.owners.items()))}:
        node = plan.owners[instance].node if instance in plan.owners else None
        row: dict[str, Any] = {"instance": instance.number, "node": node, **dict.fromkeys(COUNTS, 0)}
        row |= {"done": instance in finished, "counters": {}} | reported.get((node or "", *instance), {})
        actors[instance.actor]["instances" if instance in active else "retired"].append(row)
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
    rescale = plan.rescale and {"actor": plan.rescale.actor, "from": plan.rescale.old, "to": plan.rescale.new}
    report = {"app": app, "done": done, "nodes": nodes, "actors": actors, "edges": outline.edges, "rescaling": rescale}
    unplaced = [] if self_placing else unplaced_steps(report)
    losses = plan.final_losses(flowgraph) if flowgraph else {}
    return report | {"problems": unplaced + problems_of(report, statuses, losses)}
