"""Dividing an edge's `buffer_bytes` and `buffer_seconds` among its streams, one for each pair of instances."""

import math

from iceflow.model.graph import Edge, Graph, InstanceId
from iceflow.runtime.rescale.state import RescaleState
from iceflow.stream.consuming.inlet import TARGET_SECONDS
from iceflow.stream.producing.outlet import StreamLimits
from iceflow.stream.producing.writer import OBJECT_BYTES

DEFAULT_BUFFER_BYTES = 16 * 2**20

# A turn makes a manifest for each consumer instance, and a manifest costs a millisecond or two whatever it lists.
# So the more streams there are, the more a turn has to carry.
_SECONDS_PER_STREAM = 0.0125
_STREAMS_PER_READ = 4
_READ_BYTES = 2**20


def _buffer_bytes(graph: Graph, edge: Edge) -> int:
    return graph.actors[edge.target].buffer_bytes or graph.actors[edge.source].buffer_bytes or DEFAULT_BUFFER_BYTES


def target_seconds(graph: Graph, producer: str, consumer: str) -> float:
    """Return how many seconds of work the consumer may be behind before the producer pauses."""
    wanted = graph.actors[consumer].buffer_seconds or graph.actors[producer].buffer_seconds or TARGET_SECONDS
    edges = [edge for edge in graph.edges_from(producer).values() if edge.target == consumer]
    edges += graph.edges_from(consumer).values()  # each of the consumer's turns pays for these
    most = max((graph.actors[edge.source].instances * _width(graph, edge) for edge in edges), default=0)
    return max(wanted, _SECONDS_PER_STREAM * most)


def reads(graph: Graph, actor: str) -> int:
    """Return how often a source may be read in one turn. A source that feeds many instances needs larger turns."""
    edges = () if graph.edges_into(actor) else graph.edges_from(actor).values()
    wanted = math.ceil(sum(_width(graph, edge) for edge in edges) / _STREAMS_PER_READ)
    return max(min([wanted, *(_buffer_bytes(graph, edge) // _READ_BYTES for edge in edges)]), 1)


def _width(graph: Graph, edge: Edge) -> int:
    return 1 if edge.link == "direct" else graph.actors[edge.target].instances


def _limits(graph: Graph, producer: str, consumer: str, limit_bytes: int) -> StreamLimits:
    """Streams inside a loop are limited only by bytes, so that its rounds never wait for acknowledgements."""
    seconds, loop = target_seconds(graph, producer, consumer), graph.actors[producer].loops[:1]
    paced = seconds < math.inf and producer != consumer and not (loop and loop == graph.actors[consumer].loops[:1])
    return StreamLimits(limit_bytes, prefetches(graph, producer, consumer), seconds if paced else None)


def prefetches(graph: Graph, producer: str, consumer: str) -> bool:
    """Whether the consumer fetches ahead. The option is about an actor's inputs or, on a source, about its outputs."""
    return graph.actors[consumer].prefetch and (graph.actors[producer].prefetch or bool(graph.edges_into(producer)))


def stream_limits(graph: Graph, producer: InstanceId) -> dict[InstanceId, StreamLimits]:
    """Return the limits of a producer's streams, by consumer. Those of one edge add up to its `buffer_bytes`."""
    limits: dict[InstanceId, int] = {}
    for edge in graph.edges_from(producer.actor).values():
        consumers = [c for c in graph.actors[edge.target].ids if edge.joins(producer.number, c.number)]
        share = _buffer_bytes(graph, edge) // (1 if edge.link == "broadcast" else len(consumers) or 1)
        for consumer in consumers:
            limits[consumer] = limits.get(consumer, 0) + max(share, 1)
    return {c: _limits(graph, producer.actor, c.actor, limit) for c, limit in limits.items()}


def open_streams(graph: Graph, producer: InstanceId, rescaling: RescaleState) -> dict[InstanceId, StreamLimits]:
    return stream_limits(graph.resized(rescaling.counts), producer) if rescaling.is_active(graph, producer) else {}


def receive_budget(graph: Graph, producer: InstanceId, consumer: InstanceId) -> int:
    """Return how many bytes of one stream the consumer may hold. Those of one edge add up to its `buffer_bytes`."""
    shares = [
        max(_buffer_bytes(graph, edge) // (1 if edge.link == "direct" else graph.actors[edge.source].instances), 1)
        for edge in graph.edges_into(consumer.actor).values()
        if edge.source == producer.actor and edge.joins(producer.number, consumer.number)
    ]
    return sum(shares) if shares else DEFAULT_BUFFER_BYTES  # with no edge, it is moved state


def object_bytes(graph: Graph, producer: InstanceId) -> int:
    """Return the size for a producer's objects. Small buffers get small ones, so that several are under way."""
    return max(
        min([OBJECT_BYTES, *(stream.limit_bytes // 4 for stream in stream_limits(graph, producer).values())]), 256
    )
