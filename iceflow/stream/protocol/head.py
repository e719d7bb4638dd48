"""The head: a producer's signed answer to the question of where its logs stand, like Kafka's ListOffsets."""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import msgspec

from iceflow.codec.messages import Count, Message, encode
from iceflow.model.graph import InstanceId
from iceflow.net.fetching.packets import PacketFetcher
from iceflow.stream.protocol.run_network import RunNetwork

MAX_HEAD_CONSUMERS = 48  # as many as fit one packet; a head leaves further consumers out
OBSERVING = b"observe-"  # a question that starts with this also asks the producer to write public manifests


class LogRange(NamedTuple):
    first: Count  # the oldest manifest that the consumer has not acknowledged
    last: Count


class Head(Message):
    """The state of one producer's logs at the moment when it was asked."""

    run: Count
    first: Count  # the oldest public manifest that can be fetched
    last: Count  # the newest one
    sent: Count  # records on the public outputs, since the run began
    ended: bool
    consumers: dict[str, LogRange] = msgspec.field(name="lanes")  # by "<actor>/<instance>"
    progress: Count  # the oldest progress update that some member of the producer's loop has not acknowledged
    instances: Count  # of the producer's actor. An instance with a higher number has been scaled away

    def encode(self) -> bytes:
        return encode(msgspec.structs.replace(self, consumers=dict(islice(self.consumers.items(), MAX_HEAD_CONSUMERS))))


def ask_head(
    network: RunNetwork, producer: InstanceId, on_head: Callable[[Head], None], *, observing: bool = False
) -> PacketFetcher:
    return network.query(producer, network.names.head(producer), OBSERVING if observing else b"", Head, on_head)
