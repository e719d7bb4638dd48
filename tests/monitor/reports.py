"""Reports of a made-up flow in a steady state, at any moment."""

from iceflow.monitor.analysis.history import History

LIMIT = 1000


class Scene:
    """`edges` are such as "read>work", or "back<head" for the feedback edge from `head` to `back`."""

    def __init__(self, *edges, app="/demo", **instances):
        self.app, self.failures, self.nodes, self.edges = app, [], {}, []
        for edge in edges:
            source, target = edge.split("<")[::-1] if "<" in edge else edge.split(">")
            ends = {"source": source, "output": "out", "target": target, "input": "in"}
            self.edges.append(ends | {"link": "keyed_partition", "feedback": "<" in edge})
        actors = dict.fromkeys(edge[end] for edge in self.edges for end in ("source", "target"))
        self.instances = {(actor, n): {} for actor in actors for n in range(1, instances.get(actor, 1) + 1)}
        self.streams, self.problems = {}, []
        self.replicas, self.voters, self.takeovers = {}, [], []

    def set(self, who, **figures):
        """Of "work" or "work/2": node, busy, blocked, cpu, rate, frontier, done, backups."""
        for instance in self._named(who):
            self.instances[instance] |= figures
        return self

    def stream(self, producer, consumer, **figures):
        """backlog (in records and bytes alike, of `LIMIT`), rate, round_trip, retries, trouble."""
        for pair in ((p, c) for p in self._named(producer) for c in self._named(consumer)):
            self.streams[pair] = self.streams.get(pair, {}) | figures
        return self

    def node(self, name, **fields):
        self.nodes[name] = self.nodes.get(name, {}) | fields
        return self

    def snapshot(self, samples=2):
        history = History()
        return [history.add(self.report(100.0 + second), 1e9 + second) for second in range(samples)][-1]

    def report(self, now):
        nodes, actors = {}, {}
        for name in [*(self._host(instance) for instance in self.instances), *self.nodes]:
            told = {"alive": True, "pid": 7, "drained": False, "drops": {}, "cpu": 0.1} | self.nodes.get(name, {})
            times = {"clock": now, "cpu_seconds": told.pop("cpu") * now}
            nodes[name] = told | (times if told["alive"] else dict.fromkeys([*times, "pid"]))
        nodes.pop(None, None)
        for instance in self.instances:
            alive = nodes.get(self._host(instance), {}).get("alive")
            actors.setdefault(instance[0], {"instances": []})["instances"].append(self._row(instance, now, alive))
        for name, actor in actors.items():
            actor["replicas"] = self.replicas.get(name, 1)
        done = all(figures.get("done") for figures in self.instances.values())
        facts = {"app": self.app, "done": done, "founder": "a", "failures": self.failures}
        facts |= {"voters": self.voters, "takeovers": self.takeovers}
        return facts | {"nodes": nodes, "actors": actors, "edges": self.edges, "problems": self.problems}

    def _named(self, who):
        return [(actor, n) for actor, n in self.instances if who in (actor, f"{actor}/{n}")]

    def _host(self, instance):
        return self.instances[instance].get("node", "a")

    def _row(self, instance, now, alive):
        own = {"busy": 0.05, "blocked": 0.0, "cpu": 0.0, "rate": 100, "frontier": int(now), "done": False}
        own |= self.instances[instance]
        row = {"instance": instance[1], "node": self._host(instance), "done": own["done"], "counters": {}}
        row |= dict.fromkeys(("records_in", "records_out", "bytes_fetched", "bytes_served", "backlog_bytes"), 0)
        row["backups"] = own.get("backups", [])
        if not alive:
            return row
        sources = {edge["source"] for edge in self.edges if edge["target"] == instance[0]}
        targets = {edge["target"] for edge in self.edges if edge["source"] == instance[0]}
        shares = {"busy": own["busy"], "blocked": own["blocked"], "starved": 1 - own["busy"] - own["blocked"]}
        outputs = [self._end(instance, other, other, now) for other in self.instances if other[0] in targets]
        return row | {
            "records_in": int(own["rate"] * now) if sources else 0,
            "records_out": int(own["rate"] * now),
            "backlog_bytes": sum(end["backlog_bytes"] for end in outputs),
            "frontier": None if own["done"] else own["frontier"],
            "seconds": {phase: share * now for phase, share in shares.items()},
            "cpu_seconds": own["cpu"] * now,
            "inputs": [self._end(other, instance, other, now) for other in self.instances if other[0] in sources],
            "outputs": outputs,
        }

    def _end(self, producer, consumer, other, now):
        """The fields of both ends."""
        stream = {"backlog": 5, "rate": 100, "round_trip": 0.001, "retries": 0, "trouble": None}
        stream |= self.streams.get((producer, consumer), {})
        return {
            "actor": other[0],
            "instance": other[1],
            "records": int(stream["rate"] * now) + stream["backlog"],
            "bytes": int(10 * stream["rate"] * now),
            "retries": int(stream["retries"] * now),
            "receive_window": 4096,
            "held_bytes": 0,
            "round_trip": stream["round_trip"],
            "behind": 0,
            "trouble": stream["trouble"],
            "backlog_bytes": stream["backlog"],
            "backlog_records": stream["backlog"],
            "limit_bytes": LIMIT,
            "full": stream["backlog"] >= LIMIT,
        }


def backup(node, lag=0.0, *, current=True):
    return {
        "node": node,
        "current": current,
        "lag_commits": 3 if lag else 0,
        "lag_bytes": 9000 * lag,
        "lag_seconds": lag,
    }


def takeover(node, instances, losses=None, at=1e9):
    """It is an admin's if it has `losses`, even none."""
    return {"node": node, "at": at, "is_automatic": losses is None, "instances": instances, "losses": losses or {}}


def slow_chain(work="work", **options):
    """read > work > write, held back by `work`."""
    scene = Scene("read>work", "work>write", **options)
    scene.edges = [{key: work if value == "work" else value for key, value in edge.items()} for edge in scene.edges]
    scene.instances = {(work if actor == "work" else actor, n): {} for actor, n in scene.instances}
    return scene.set("read", blocked=0.9).set(work, busy=1.0, cpu=0.95, node="b").stream("read", work, backlog=LIMIT)
