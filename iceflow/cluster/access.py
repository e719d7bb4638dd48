"""What a process needs to put questions to the nodes of a run, whether or not it is a member."""

from typing import NamedTuple, TypeAlias

from iceflow.net.security.signing import Trust
from iceflow.net.transport.endpoint import Endpoint
from iceflow.stream.protocol.names import RunNames
from iceflow.stream.protocol.run_network import RunNetwork


class Outsider(NamedTuple):
    """The access of a process that is not a member. A member's `RunNetwork` has the same three attributes."""

    endpoint: Endpoint
    trust: Trust
    names: RunNames


RunAccess: TypeAlias = RunNetwork | Outsider
