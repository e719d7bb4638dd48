"""The head: a producer's answer to "where are your streams now?"."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar

from iceflow.codec.messages import read_message, write_message
from iceflow.model.graph import InstanceId
from iceflow.net.fetching.packets import PacketFetcher
from iceflow.net.packets.name import generic
from iceflow.net.packets.packet import Data
from iceflow.net.security.signing import Signer
from iceflow.stream.protocol.run_network import RunNetwork

MAX_HEAD_CONSUMERS = 48  # as many as fit one packet; further consumers are left out
_SHAPES = {
    "run": int,
    "first": int,
    "last": int,
    "sent": int,
    "ended": bool,
    "lanes": {str: (int, int)},
    "progress": int,
    "instances": int,
}


@dataclass(frozen=True)
class Head:
    OBSERVING: ClassVar[bytes] = b"observe-"  # a question that starts so asks for public windows from now on

    run: int
    first: int  # the oldest public window that can be fetched
    last: int
    sent: int  # records on the public outputs, in all
    ended: bool
    consumers: dict[str, list[int]]  # for each consumer, the oldest window that it has not reported, and the last
    progress: int = 1  # the oldest progress entry that some member of its loop has not reported
    instances: int = 1  # of its actor; one with a higher number has been scaled away, and sends nothing

    def encode(self) -> bytes:
        return write_message(
            **{name: getattr(self, name, None) for name in _SHAPES}
            | {"lanes": dict(islice(self.consumers.items(), MAX_HEAD_CONSUMERS))}
        )

    @classmethod
    def decode(cls, content: bytes) -> "Head":
        fields = read_message(content, **_SHAPES)
        return cls(*(fields[name] for name in _SHAPES))


def ask_head(
    network: RunNetwork, producer: InstanceId, on_head: Callable[[Head], None], *, observing: bool = False
) -> PacketFetcher:
    """The question has a random name, so the answer is newer than this call."""

    def on_data(data: Data, signer: Signer) -> None:
        on_head(Head.decode(data.content))

    question = (Head.OBSERVING if observing else b"") + network.endpoint.random.randbytes(8).hex().encode()
    return network.ask(producer, network.names.head(producer) + generic(question), on_data)
