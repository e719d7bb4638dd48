"""The links of a topology, the NDN faces over them, and shortest paths."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class LinkSpec:
    """A link between two hosts or switches. Each direction has this delay, loss and bandwidth for itself."""

    a: str
    b: str
    delay: float = 0.0  # seconds
    jitter: float = 0.0  # seconds, added to or taken from the delay
    loss: float = 0.0  # percent
    bw: float | None = None  # Mbit/s
    max_queue_size: int = 1000  # packets that wait for their turn

    @property
    def name(self) -> str:
        return f"{self.a}:{self.b}"


class FaceSpec(NamedTuple):
    """An NDN face: the forwarders of two hosts are neighbours, over a link or through switches."""

    a: str
    b: str
    cost: float  # by default, the delay in milliseconds
    switches: tuple[str, ...] = ()  # on the way from a to b

    def path_from(self, host: str) -> tuple[str, ...]:
        """Return both hosts and the switches between them, starting at `host`."""
        path = (self.a, *self.switches, self.b)
        return path if host == self.a else path[::-1]


def faces_between(hosts: Collection[str], links: Iterable[LinkSpec]) -> list[FaceSpec]:
    """Return a face for each pair of hosts that a link joins, or else switches do, by the path of least delay."""
    edges = [FaceSpec(link.a, link.b, link.delay * 1000) for link in links]
    faces = {frozenset(edge[:2]): edge for edge in edges if edge.a in hosts and edge.b in hosts}
    switched = [edge for edge in edges if frozenset(edge[:2]) not in faces]
    for host in hosts:
        for other, (cost, path) in _shortest(host, switched, dead_ends=hosts).items():
            if other in hosts and other != host:
                faces.setdefault(frozenset((host, other)), FaceSpec(host, other, cost, path[1:-1]))
    return list(faces.values())


def routes_to(target: str, faces: Iterable[FaceSpec]) -> dict[str, str]:
    """Return each other host's next hop towards `target`. The hops form a tree, so no packet can go in a circle."""
    return {host: path[-2] for host, (_, path) in _shortest(target, faces).items() if host != target}


def _shortest(
    start: str, edges: Iterable[FaceSpec], dead_ends: Collection[str] = ()
) -> dict[str, tuple[float, tuple[str, ...]]]:
    """Return the cost and the cheapest path from `start` to each place. No path leads through one of `dead_ends`.

    Ties go to the path with the fewest hops, and then by name.
    """
    around = defaultdict(list)
    for edge in edges:
        around[edge.a].append((edge.b, edge.cost))
        around[edge.b].append((edge.a, edge.cost))
    found: dict[str, tuple[float, tuple[str, ...]]] = {}
    frontier: list[tuple[float, int, tuple[str, ...]]] = [(0.0, 0, (start,))]
    while frontier:
        cost, hops, path = heapq.heappop(frontier)
        if path[-1] in found:
            continue
        found[path[-1]] = cost, path
        if path[-1] == start or path[-1] not in dead_ends:
            for place, more in around[path[-1]]:
                heapq.heappush(frontier, (round(cost + more, 6), hops + 1, (*path, place)))
    return found
