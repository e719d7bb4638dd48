"""How an edge's `buffer_bytes` is shared out among its streams, and which of them keep to a target time."""

import math

from iceflow.model.graph import Edge, Graph, InstanceId
from iceflow.runtime.rescale.state import RescaleState
from iceflow.stream.consuming.inlet import TARGET_SECONDS
from iceflow.stream.producing.outlet import StreamLimits
from iceflow.stream.producing.writer import OBJECT_BYTES

DEFAULT_BUFFER_BYTES = 16 * 2**20

# A turn makes a window for each consumer instance, and a window costs a millisecond or two whatever it holds. So the
# more of them there are, the more a turn has to carry.
_SECONDS_A_LANE = 0.0125
_LANES_A_READ = 4
_READ_BYTES = 2**20


def _buffer_bytes(graph: Graph, edge: Edge) -> int:
    return graph.actors[edge.target].buffer_bytes or graph.actors[edge.source].buffer_bytes or DEFAULT_BUFFER_BYTES


def target_seconds(graph: Graph, producer: str, consumer: str) -> float:
    wanted = graph.actors[consumer].buffer_seconds or graph.actors[producer].buffer_seconds or TARGET_SECONDS
    edges = [edge for edge in graph.edges_from(producer).values() if edge.target == consumer]
    edges += graph.edges_from(consumer).values()  # each of the consumer's turns pays for these
    most = max((graph.actors[edge.source].instances * _width(graph, edge) for edge in edges), default=0)
    return max(wanted, _SECONDS_A_LANE * most)


def reads(graph: Graph, actor: str) -> int:
    """How often a source may be woken in one turn."""
    edges = () if graph.edges_into(actor) else graph.edges_from(actor).values()
    wanted = math.ceil(sum(_width(graph, edge) for edge in edges) / _LANES_A_READ)
    return max(min([wanted, *(_buffer_bytes(graph, edge) // _READ_BYTES for edge in edges)]), 1)


def _width(graph: Graph, edge: Edge) -> int:
    return 1 if edge.link == "direct" else graph.actors[edge.target].instances


def _lane(graph: Graph, producer: str, consumer: str, limit_bytes: int) -> StreamLimits:
    """A loop's rounds must not wait for reports."""
    seconds, loop = target_seconds(graph, producer, consumer), graph.actors[producer].loops[:1]
    paced = seconds < math.inf and producer != consumer and not (loop and loop == graph.actors[consumer].loops[:1])
    return StreamLimits(limit_bytes, prefetches(graph, producer, consumer), seconds if paced else None)


def prefetches(graph: Graph, producer: str, consumer: str) -> bool:
    """`prefetch` is about an actor's inputs; a source has none, so there it is about the outputs."""
    return graph.actors[consumer].prefetch and (graph.actors[producer].prefetch or bool(graph.edges_into(producer)))


def lanes(graph: Graph, producer: InstanceId) -> dict[InstanceId, StreamLimits]:
    """A producer's backlog for an edge is at most the edge's buffer, in all."""
    limits: dict[InstanceId, int] = {}
    for edge in graph.edges_from(producer.actor).values():
        consumers = [c for c in graph.actors[edge.target].ids if edge.joins(producer.number, c.number)]
        share = _buffer_bytes(graph, edge) // (1 if edge.link == "broadcast" else len(consumers) or 1)
        for consumer in consumers:
            limits[consumer] = limits.get(consumer, 0) + max(share, 1)
    return {c: _lane(graph, producer.actor, c.actor, limit) for c, limit in limits.items()}


def open_lanes(graph: Graph, producer: InstanceId, rescaling: RescaleState) -> dict[InstanceId, StreamLimits]:
    return lanes(graph.resized(rescaling.counts), producer) if rescaling.is_active(graph, producer) else {}


def receive_budget(graph: Graph, producer: InstanceId, consumer: InstanceId) -> int:
    """What a consumer holds of an edge is at most the edge's buffer too."""
    shares = [
        max(_buffer_bytes(graph, edge) // (1 if edge.link == "direct" else graph.actors[edge.source].instances), 1)
        for edge in graph.edges_into(consumer.actor).values()
        if edge.source == producer.actor and edge.joins(producer.number, consumer.number)
    ]
    return sum(shares) if shares else DEFAULT_BUFFER_BYTES  # with no edge, it is moved state


def object_bytes(graph: Graph, producer: InstanceId) -> int:
    """Small buffers get small objects, so that several are under way at once."""
    return max(min([OBJECT_BYTES, *(lane.limit_bytes // 4 for lane in lanes(graph, producer).values())]), 256)
