"""What a process needs to take part in a run as a node, or to put questions to the nodes from outside."""

from typing import NamedTuple, Protocol, TypeAlias

import msgspec

from iceflow.codec.messages import encode
from iceflow.model.errors import IceFlowError, StoreError
from iceflow.net.security.signing import Trust
from iceflow.net.transport.endpoint import Endpoint
from iceflow.net.transport.registrar import Registrar
from iceflow.store import Store
from iceflow.store.batch import WriteBatch
from iceflow.stream.protocol.names import RunNames
from iceflow.stream.protocol.run_network import RunNetwork

ONLY_ADMINS = "only an admin key may do that; issue one with `iceflow keys issue --admin`"


class Halt(Protocol):
    """Stops the node for an error. An error is `shared` if other nodes should hear of it."""

    def __call__(self, error: IceFlowError, *, shared: bool = False) -> None: ...


class NodeServices(msgspec.Struct):
    """What all parts of a node share, from before it has a run. `store` is the node's own, not an instance's."""

    endpoint: Endpoint
    registrar: Registrar
    trust: Trust
    store: Store
    halt: Halt

    def commit(self, key: bytes, row: object) -> bool:
        """Store one row, and return whether that succeeded. If it did not, the node has been halted."""
        batch = WriteBatch()
        batch.put(key, encode(row))
        try:
            self.store.commit(batch)
        except StoreError as error:
            self.halt(error)
            return False
        return True


class Outsider(NamedTuple):
    """The access of a process that is not a member. A member's `RunNetwork` has the same three attributes."""

    endpoint: Endpoint
    trust: Trust
    names: RunNames


RunAccess: TypeAlias = RunNetwork | Outsider
