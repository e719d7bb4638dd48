"""How an edge's `buffer_bytes` is shared out among its streams."""

from iceflow.model.graph import Edge, Graph, InstanceId
from iceflow.stream.outlet import Lane
from iceflow.stream.writer import OBJECT_BYTES

DEFAULT_BUFFER_BYTES = 16 * 2**20


def _buffer_bytes(graph: Graph, edge: Edge) -> int:
    return graph.actors[edge.target].buffer_bytes or graph.actors[edge.source].buffer_bytes or DEFAULT_BUFFER_BYTES


def prefetches(graph: Graph, producer: str, consumer: str) -> bool:
    """`prefetch` is about an actor's inputs; a source has none, so there it is about the outputs."""
    return graph.actors[consumer].prefetch and (graph.actors[producer].prefetch or bool(graph.edges_into(producer)))


def lanes(graph: Graph, producer: InstanceId) -> dict[InstanceId, Lane]:
    """A producer's backlog for an edge is at most the edge's buffer, in all."""
    limits: dict[InstanceId, int] = {}
    for edge in graph.edges_from(producer.actor).values():
        consumers = [c for c in graph.actors[edge.target].ids if edge.joins(producer.number, c.number)]
        share = _buffer_bytes(graph, edge) // (1 if edge.link == "broadcast" else len(consumers))
        for consumer in consumers:
            limits[consumer] = limits.get(consumer, 0) + max(share, 1)
    return {c: Lane(limit, prefetches(graph, producer.actor, c.actor)) for c, limit in limits.items()}


def receive_budget(graph: Graph, producer: InstanceId, consumer: InstanceId) -> int:
    """What a consumer holds of an edge is at most the edge's buffer too."""
    return sum(
        max(_buffer_bytes(graph, edge) // (1 if edge.link == "direct" else graph.actors[edge.source].instances), 1)
        for edge in graph.edges_into(consumer.actor).values()
        if edge.source == producer.actor and edge.joins(producer.number, consumer.number)
    )


def object_bytes(graph: Graph, producer: InstanceId) -> int:
    """Small buffers get small objects, so that several are under way at once."""
    return max(min([OBJECT_BYTES, *(lane.limit_bytes // 4 for lane in lanes(graph, producer).values())]), 256)
