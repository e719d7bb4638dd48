"""Links, the faces over them, and shortest paths."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class LinkSpec:
    """Each direction has these qualities by itself."""

    a: str
    b: str
    delay: float = 0.0  # seconds
    jitter: float = 0.0  # seconds, either way
    loss: float = 0.0  # percent
    bw: float | None = None  # Mbit/s
    max_queue_size: int = 1000  # packets that wait for their turn

    @property
    def name(self) -> str:
        return f"{self.a}:{self.b}"


class FaceSpec(NamedTuple):
    """Two hosts whose forwarders are neighbours."""

    a: str
    b: str
    cost: float  # by default, the delay in milliseconds
    switches: tuple[str, ...] = ()  # on the way from a to b

    def way_from(self, host: str) -> tuple[str, ...]:
        """Both ends and all between them."""
        way = (self.a, *self.switches, self.b)
        return way if host == self.a else way[::-1]


def faces_between(hosts: Collection[str], links: Iterable[LinkSpec]) -> list[FaceSpec]:
    """A face for each two hosts that a link joins, or else switches, by the way with the least delay."""
    edges = [FaceSpec(link.a, link.b, link.delay * 1000) for link in links]
    faces = {frozenset(edge[:2]): edge for edge in edges if edge.a in hosts and edge.b in hosts}
    switched = [edge for edge in edges if frozenset(edge[:2]) not in faces]
    for host in hosts:
        for other, (cost, way) in _shortest(host, switched, dead_ends=hosts).items():
            if other in hosts and other != host:
                faces.setdefault(frozenset((host, other)), FaceSpec(host, other, cost, way[1:-1]))
    return list(faces.values())


def routes_to(target: str, faces: Iterable[FaceSpec]) -> dict[str, str]:
    """The next hop of every other host that reaches `target`. Together they form a tree, so nothing goes round."""
    return {host: way[-2] for host, (_, way) in _shortest(target, faces).items() if host != target}


def _shortest(
    start: str, edges: Iterable[FaceSpec], dead_ends: Collection[str] = ()
) -> dict[str, tuple[float, tuple[str, ...]]]:
    """The cheapest way from `start` to each place; of equal ones, that with the fewest hops, and then by name."""
    around = defaultdict(list)
    for edge in edges:
        around[edge.a].append((edge.b, edge.cost))
        around[edge.b].append((edge.a, edge.cost))
    found: dict[str, tuple[float, tuple[str, ...]]] = {}
    frontier: list[tuple[float, int, tuple[str, ...]]] = [(0.0, 0, (start,))]
    while frontier:
        cost, hops, way = heapq.heappop(frontier)
        if way[-1] in found:
            continue
        found[way[-1]] = cost, way
        if way[-1] == start or way[-1] not in dead_ends:
            for place, more in around[way[-1]]:
                heapq.heappush(frontier, (round(cost + more, 6), hops + 1, (*way, place)))
    return found
