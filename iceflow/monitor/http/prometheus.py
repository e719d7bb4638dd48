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
from iceflow.monitor.analysis.latencies import latencies_of
from iceflow.monitor.health import KINDS, Problem
from iceflow.monitor.report_rows import Report, Row, copies_of, is_alive, peer_of, rows_of, state_of, wants_backups
from iceflow.runtime.latency import LatencyHistogram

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
_BACKUP = {
    "current": ("backup_current", "Whether a backup has all that was released, and so could take over."),
    "lag_commits": ("backup_lag_commits", "How many of an instance's commits a backup has yet to acknowledge."),
    "lag_bytes": ("backup_lag_bytes", "The size of the commits that a backup has yet to acknowledge."),
    "lag_seconds": ("backup_lag_seconds", "The age of the oldest commit that a backup has yet to acknowledge."),
}
_COPIES = "How many nodes that are up have all that an instance has released."
_TAKEOVER = "The Unix time at which instances were last taken over from a node."
_DROPS = "Packets that a node has dropped since its process started."
_SECONDS = "Time that an instance has spent busy, blocked and starved since it last started."
_EDGE_LATENCY = "Each record's time from its producer's commit to its consumer's, since the consumer last started."
_FLOW_LATENCY = "Each record's time from its source's read to its sink's commit, since the sink last started."
_LATENCY_BOUNDS = [2.0**power for power in range(-12, 7)]  # from a quarter of a millisecond to about a minute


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
        if wants_backups(report):
            self._copies(report)
        for node, at in {takeover["node"]: takeover["at"] for takeover in report.get("takeovers", ())}.items():
            self._add("last_takeover_timestamp_seconds", _TAKEOVER, at, node=node)
        for instance, row in rows_of(report).items():  # not summed, since a restart of one would look like one of all
            latencies = latencies_of({instance: row})
            for (source, target), histogram in latencies.edges.items():
                labels = {"source": source, "target": target, "consumer": instance}
                self._histogram("edge_latency_seconds", _EDGE_LATENCY, histogram, **labels)
            for sink, histogram in latencies.sinks.items():
                self._histogram("flow_latency_seconds", _FLOW_LATENCY, histogram, actor=sink, number=instance.number)

    def collect(self) -> Iterator[Metric]:
        return iter(self._families.values())

    def _problems(self, problems: Sequence[Problem]) -> None:
        """Count the usual kinds even at 0, so that an alert can tell a healthy flow from a missing metric."""
        kinds = dict.fromkeys(KINDS, 0) | Counter(problem["kind"] for problem in problems)
        for kind, count in kinds.items():
            self._add("problems", "How many problems of a kind the report lists.", count, kind=kind)
        for kind, step, node in dict.fromkeys((p["kind"], p["step"] or "", p["node"] or "") for p in problems):
            self._add("problem", "1 for each problem that the report lists.", 1, kind=kind, step=step, node=node)

    def _copies(self, report: Report) -> None:
        for name in report["nodes"]:
            self._add("node_voter", "Whether the node votes on the plan.", name in report.get("voters", ()), node=name)
        for name, actor in report["actors"].items():
            self._add("replicas", "How many copies each instance is to have.", actor.get("replicas", 1), actor=name)
        for instance, row in rows_of(report).items():
            labels = {"actor": instance.actor, "number": instance.number, "node": row["node"] or ""}
            self._add("copies", _COPIES, copies_of(report, row), **labels)
            for backup in row.get("backups", ()):
                self._fields(_BACKUP, backup, **labels, backup=backup["node"])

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

    def _histogram(self, name: str, meaning: str, histogram: LatencyHistogram, /, **labels: object) -> None:
        name, texts, records = f"iceflow_{name}", self._texts(labels), histogram.records
        family = self._families.setdefault(name, Metric(name, meaning, "histogram"))
        for bound in _LATENCY_BOUNDS:
            family.add_sample(f"{name}_bucket", texts | {"le": str(bound)}, histogram.records_within(bound))
        family.add_sample(f"{name}_bucket", texts | {"le": "+Inf"}, records)
        family.add_sample(f"{name}_count", texts, records)
        family.add_sample(f"{name}_sum", texts, histogram.seconds)

    def _texts(self, labels: Mapping[str, object]) -> dict[str, str]:
        return {key: harmless(str(label)) for key, label in {"app": self._app, **labels}.items()}

    def _add(self, name: str, meaning: str, value: float, /, **labels: object) -> None:
        name = f"iceflow_{name}"
        if name not in self._families:
            kind = "counter" if name.endswith("_total") else "gauge"
            self._families[name] = Metric(name.removesuffix("_total"), meaning, kind)
        self._families[name].add_sample(name, self._texts(labels), float(value))
