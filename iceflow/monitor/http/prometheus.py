"""Writes a snapshot in Prometheus's text format. The counts of a node that is down are left out, not given as 0."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from iceflow.model.printable import harmless
from iceflow.monitor.analysis.diagnosis import Cause
from iceflow.monitor.analysis.history import Snapshot
from iceflow.monitor.health import KINDS, Problem
from iceflow.monitor.report_rows import Row, is_alive, peer_of, state_of

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# These map a field of the report to the name and help text of its metric. A name that ends in `_total` is a counter.
# Only `records_in` and `records_out` are stored. The other counters restart from 0, and their help texts say so.
_NODE = {
    "alive": ("node_up", "Whether the node answered."),
    "drained": ("node_drained", "Whether the node was drained, and so may be down."),
    "cpu_seconds": ("node_cpu_seconds_total", "CPU time of the node's process since it started."),
}
_INSTANCE = {
    "records_in": ("records_in_total", "Records that an instance has processed and committed."),
    "records_out": ("records_out_total", "Records that an instance has sent and committed."),
    "bytes_fetched": ("fetched_bytes_total", "Bytes that an instance has fetched since its process started."),
    "bytes_served": ("served_bytes_total", "Bytes that an instance has served since its process started."),
    "backlog_bytes": ("backlog_bytes", "An instance's output that its consumers have not yet committed."),
    "frontier": ("frontier_epoch", "The earliest epoch that is open at an instance."),
    "cpu_seconds": ("instance_cpu_seconds_total", "Time an instance ran or was ready to, since it last started."),
}
_INPUT = {
    "records": ("stream_records_total", "Records that the consumer has taken from a stream since its process started."),
    "bytes": ("stream_bytes_total", "Bytes that the consumer has fetched of a stream since its process started."),
    "retries": ("stream_retries_total", "Interests that the consumer has sent again since its process started."),
    "receive_window": ("stream_receive_window_bytes", "How much of a stream the consumer may hold."),
    "held_bytes": ("stream_held_bytes", "How much of a stream the consumer holds or is fetching."),
    "round_trip": ("stream_round_trip_seconds", "The smoothed round trip from consumer to producer."),
    "behind": ("stream_behind_windows", "Manifests that the consumer knows of and has not taken."),
}
_OUTPUT = {
    "backlog_bytes": ("stream_backlog_bytes", "How much of a stream the producer keeps for the consumer."),
    "limit_bytes": ("stream_backlog_limit_bytes", "The most that a stream's backlog may be."),
    "backlog_records": ("stream_backlog_records", "The records in a stream's backlog."),
    "full": ("stream_full", "Whether a stream's backlog holds its producer back."),
}
_DROPS = "Packets that a node has dropped since its process started."
_SECONDS = "Time that an instance has spent busy, blocked and starved since it last started."


def metrics_of(snapshot: Snapshot) -> bytes:
    return generate_latest(_SnapshotCollector(snapshot))


class _SnapshotCollector(Collector):
    """Holds the metrics of one snapshot, in the form that prometheus_client writes out."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._families: dict[str, Metric] = {}
        report, diagnosis = snapshot.report, snapshot.diagnosis
        self._app = report["app"]
        self._add("done", "Whether the whole flow has finished.", report["done"])
        self._add("failed", "Whether the flow has failed.", bool(report.get("failures")))
        for cause in get_args(Cause):
            self._add("diagnosis", "1 for the present cause.", diagnosis.cause == cause, cause=cause)
        self._problems(snapshot.problems)
        for name, node in report["nodes"].items():
            self._fields(_NODE, node, node=name)
            for reason, count in node["drops"].items():
                self._add("dropped_packets_total", _DROPS, count, node=name, reason=reason)
        for name, actor in report["actors"].items():
            self._add("instances", "How many instances an actor has.", len(actor["instances"]), actor=name)
            self._add("bottleneck", "1 for the actor that the diagnosis names.", diagnosis.actor == name, actor=name)
            for row in actor["instances"]:
                labels = {"actor": name, "number": row["instance"], "node": row["node"] or ""}
                self._add("instance_done", "Whether an instance has finished.", row["done"], **labels)
                self._add("instance_up", "Whether an instance runs.", state_of(report, row) == "running", **labels)
                if is_alive(report, row["node"]):
                    self._instance(row, labels)

    def collect(self) -> Iterator[Metric]:
        return iter(self._families.values())

    def _problems(self, problems: Sequence[Problem]) -> None:
        """Count the usual kinds even at 0, so that an alert can tell a healthy flow from a missing metric."""
        kinds = dict.fromkeys(KINDS, 0) | Counter(problem["kind"] for problem in problems)
        for kind, count in kinds.items():
            self._add("problems", "How many problems of a kind the report lists.", count, kind=kind)
        for kind, step, node in dict.fromkeys((p["kind"], p["step"] or "", p["node"] or "") for p in problems):
            self._add("problem", "1 for each problem that the report lists.", 1, kind=kind, step=step, node=node)

    def _instance(self, row: Row, labels: Mapping[str, Any]) -> None:
        self._fields(_INSTANCE, row, **labels)
        for state, seconds in row.get("seconds", {}).items():
            self._add("instance_seconds_total", _SECONDS, seconds, **labels, state=state)
        for counter, count in row["counters"].items():
            self._add("actor_counter", "An actor's own counters, such as dropped.", count, **labels, counter=counter)
        own = f"{labels['actor']}/{labels['number']}"
        for end in row.get("inputs", ()):
            ends = {"source": end["actor"], "target": labels["actor"]}
            self._fields(_INPUT, end, **ends, producer=peer_of(end), consumer=own)
        for end in row.get("outputs", ()):
            ends = {"source": labels["actor"], "target": end["actor"]}
            self._fields(_OUTPUT, end, **ends, producer=own, consumer=peer_of(end))

    def _fields(self, fields: Mapping[str, tuple[str, str]], row: Row, /, **labels: object) -> None:
        for field, (name, meaning) in fields.items():
            if row.get(field) is not None:
                self._add(name, meaning, row[field], **labels)

    def _add(self, name: str, meaning: str, value: float, /, **labels: object) -> None:
        name = f"iceflow_{name}"
        if name not in self._families:
            kind = "counter" if name.endswith("_total") else "gauge"
            self._families[name] = Metric(name.removesuffix("_total"), meaning, kind)
        texts = {key: harmless(str(label)) for key, label in {"app": self._app, **labels}.items()}
        self._families[name].add_sample(name, texts, float(value))
