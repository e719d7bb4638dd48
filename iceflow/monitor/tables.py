"""The tables that both `iceflow top` and the live page show, and the parts of them that `iceflow status` shows too."""

import math
from datetime import UTC, datetime
from typing import NamedTuple

from iceflow.model.graph import InstanceId
from iceflow.monitor.analysis.history import Snapshot
from iceflow.monitor.analysis.rates import EdgeRates, InstanceRates, Rates, StreamRates
from iceflow.monitor.figures import listed, short_number, short_size, short_time
from iceflow.monitor.report_rows import Report, Row, copies_of, rows_of, silent_backups, wants_backups

NOTHING = "-"

_LATEST_TIME = 2.0**37  # beyond this, the year may have more than four digits


class TableColumn(NamedTuple):
    """A column's heading, and how it is laid out. Numeric columns are aligned to the right."""

    title: str
    numeric: bool = True
    drop_order: int = 0  # on a narrow screen the column with the highest is dropped first; 0 is never dropped


class TableRow(NamedTuple):
    """The formatted cells of one instance, edge, node or takeover."""

    cells: dict[TableColumn, str]
    blamed: bool  # the diagnosis names this row as the cause


def tables_of(snapshot: Snapshot) -> dict[str, list[TableRow]]:
    """Return the rows of each table that has any, by its title. All rows of a table have the same columns."""
    rates, diagnosis = snapshot.rates, snapshot.diagnosis
    streams = [stream for edge in rates.edges for stream in edge.streams]
    down = diagnosis.nodes if diagnosis.cause == "down" else ()
    copies = copy_cells(snapshot.report)
    tables = {
        "Instances": [
            TableRow(_instance(i, streams) | copies[i.id], is_blamed(snapshot, i)) for i in rates.instances.values()
        ],
        "Edges": [TableRow(_edge(edge, rates), diagnosis.edge == (edge.source, edge.target)) for edge in rates.edges],
        "Nodes": [TableRow(_node(snapshot, name), name in down) for name in snapshot.report["nodes"]],
        "Takeovers": [TableRow(cells, blamed=False) for cells in takeover_cells(snapshot.report)],
    }
    return {title: rows for title, rows in tables.items() if rows}


def is_blamed(snapshot: Snapshot, instance: InstanceRates) -> bool:
    """Whether the diagnosis names this instance: as the bottleneck, or as down or unplaced."""
    diagnosis = snapshot.diagnosis
    if diagnosis.cause in ("cpu", "waiting"):
        return diagnosis.actor == instance.id.actor and diagnosis.instance in (None, instance.id.number)
    return diagnosis.cause in ("down", "unplaced") and instance.state == diagnosis.cause


def edge_latency(edge: EdgeRates, rates: Rates, percent: int) -> str:
    histogram = rates.latencies.edges.get((edge.source, edge.target))
    return NOTHING if histogram is None else short_time(histogram.percentile(percent) or 0)


def flow_latency(rates: Rates) -> str | None:
    """Return the latency from source to sink in words, or None if no record has lately reached a sink."""
    median, high = map(rates.latencies.flow.percentile, (50, 99))
    return f"From source to sink: median {short_time(median)}, p99 {short_time(high)}" if median and high else None


def node_state(snapshot: Snapshot, name: str | None) -> str:
    node = snapshot.report["nodes"].get(name, {})
    return "drained" if node.get("drained") else "up" if node.get("alive") else "down"


def dropped_packets(node: Row) -> str:
    return ", ".join(f"{reason} {count}" for reason, count in sorted(node["drops"].items())) or NOTHING


def has_labels(report: Report) -> bool:
    """Whether a table of nodes should have a column for their labels."""
    nodes, actors = report["nodes"].values(), report["actors"].values()
    return any(node.get("labels") for node in nodes) or any(actor.get("requires") for actor in actors)


def labels_of(node: Row) -> str:
    return ", ".join(node.get("labels", ())) or NOTHING


def vote_cells(report: Report, node: str) -> dict[TableColumn, str]:
    """Return whether a node is a voter, in a run with backups."""
    votes = "yes" if node in report.get("voters", ()) else "no"
    return {TableColumn("votes", numeric=False, drop_order=2): votes} if wants_backups(report) else {}


def copy_cells(report: Report) -> dict[InstanceId, dict[TableColumn, str]]:
    """Return what is shown of each instance's copies. That is nothing, unless some actor is to have backups."""
    is_shown = wants_backups(report)
    return {
        instance: _copies(report, row, report["actors"][instance.actor].get("replicas", 1)) if is_shown else {}
        for instance, row in rows_of(report).items()
    }


def takeover_cells(report: Report) -> list[dict[TableColumn, str]]:
    """Return a row for each node that has taken instances over from another, the latest first."""
    return [
        _takeover(takeover, node)
        for takeover in reversed(report.get("takeovers", ()))
        for node in sorted(set(takeover["instances"].values()))
    ]


def _copies(report: Report, row: Row, wanted: int) -> dict[TableColumn, str]:
    backups, silent = row.get("backups", ()), silent_backups(report, row)
    nodes = (b["node"] + (" (down)" if b["node"] in silent else "" if b["current"] else " (copying)") for b in backups)
    lags = [backup["lag_seconds"] for backup in backups if backup["current"] and backup["lag_seconds"] is not None]
    lag = NOTHING if not lags else short_time(max(lags)) if max(lags) else "0"
    return {
        TableColumn("copies", drop_order=1): f"{copies_of(report, row)}/{wanted}",
        TableColumn("lag", drop_order=2): lag,
        TableColumn("backups", numeric=False, drop_order=4): ", ".join(nodes) or NOTHING,
    }


def _takeover(takeover: Row, node: str) -> dict[TableColumn, str]:
    instances, at = [instance for instance, to in takeover["instances"].items() if to == node], takeover["at"]
    when = f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC" if 0 <= at < _LATEST_TIME else NOTHING
    loss = ", with a loss" if takeover["losses"].keys() & instances else ""
    return {
        TableColumn("taken over", numeric=False): listed(instances),
        TableColumn("from", numeric=False): takeover["node"],
        TableColumn("to", numeric=False): node,
        TableColumn("at", numeric=False): when,
        TableColumn("by", numeric=False, drop_order=1): "failover" if takeover["is_automatic"] else f"replace{loss}",
    }


def _instance(instance: InstanceRates, streams: list[StreamRates]) -> dict[TableColumn, str]:
    running = instance.state == "running"
    measured, has_output = running and instance.measured, running or instance.backlog_bytes > 0
    inputs = [stream for stream in streams if running and stream.consumer == instance.id]
    window, retries = sum(stream.receive_window for stream in inputs), sum(stream.retries for stream in inputs)
    has_frontier = has_output and instance.frontier is not None
    return {
        TableColumn("instance", numeric=False): str(instance.id),
        TableColumn("node", numeric=False): instance.node or NOTHING,
        TableColumn("in/s"): short_number(instance.records_in) if measured else NOTHING,
        TableColumn("out/s"): short_number(instance.records_out) if measured else NOTHING,
        TableColumn("busy"): _share(instance.busy) if measured else NOTHING if running else instance.state,
        TableColumn("starved"): _share(instance.starved) if measured else NOTHING,
        TableColumn("blocked"): _share(instance.blocked) if measured else NOTHING,
        TableColumn("cpu", drop_order=3): _share(instance.cpu) if measured else NOTHING,
        TableColumn("frontier", drop_order=1): str(instance.frontier) if has_frontier else NOTHING,
        TableColumn("backlog", drop_order=2): short_size(instance.backlog_bytes) if has_output else NOTHING,
        TableColumn("window", drop_order=4): short_size(window) if inputs else NOTHING,
        TableColumn("rtt", drop_order=5): _time(max((stream.round_trip for stream in inputs), default=0.0)),
        TableColumn("retries/s", drop_order=6): short_number(retries) if inputs else NOTHING,
    }


def _edge(edge: EdgeRates, rates: Rates) -> dict[TableColumn, str]:
    links = ", ".join(edge.links) + (", feedback" if edge.feedback else "")
    return {
        TableColumn("edge", numeric=False): f"{edge.source} > {edge.target}",
        TableColumn("link", numeric=False, drop_order=6): links,
        TableColumn("records/s"): short_number(edge.records),
        TableColumn("latency", drop_order=1): edge_latency(edge, rates, 50),
        TableColumn("p99", drop_order=7): edge_latency(edge, rates, 99),
        TableColumn("bytes/s", drop_order=3): short_size(edge.bytes),
        TableColumn("backlog"): short_size(edge.backlog_bytes),
        TableColumn("full", drop_order=2): _share(edge.fill),
        TableColumn("delay", drop_order=4): _time(max((stream.delay for stream in edge.streams), default=0.0)),
        TableColumn("behind", drop_order=5): str(edge.behind),
        TableColumn("window", drop_order=1): short_size(edge.receive_window),
        TableColumn("rtt"): _time(edge.round_trip),
        TableColumn("retries/s"): short_number(edge.retries),
    }


def _node(snapshot: Snapshot, name: str) -> dict[TableColumn, str]:
    node, rates = snapshot.report["nodes"][name], snapshot.rates
    labels = {TableColumn("labels", numeric=False, drop_order=3): labels_of(node)}
    return {
        TableColumn("node", numeric=False): name,
        TableColumn("state", numeric=False): node_state(snapshot, name),
        **vote_cells(snapshot.report, name),
        **(labels if has_labels(snapshot.report) else {}),
        TableColumn("pid", drop_order=2): str(node["pid"] or NOTHING),
        TableColumn("cpu"): _share(rates.node_cpu.get(name)),
        TableColumn("instances"): str(sum(instance.node == name for instance in rates.instances.values())),
        TableColumn("dropped packets", numeric=False, drop_order=1): dropped_packets(node),
    }


def _share(share: float | None) -> str:
    return NOTHING if share is None else f"{share:.0%}"


def _time(seconds: float) -> str:
    return "stuck" if seconds == math.inf else short_time(seconds) if seconds else NOTHING
