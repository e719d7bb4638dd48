"""The three inquiries about settings: an admin's two steps, and the question of a node that has just started."""

from typing import Any

from iceflow.cluster.inquiries import Topic
from iceflow.codec.messages import Count, NodeMessage


class Proposal(NodeMessage):
    """Asks whether a node would take these values. It changes nothing."""

    texts: dict[str, str]


class Judgement(NodeMessage):
    """A node's answer to a proposal."""

    refused: str | None
    type_names: dict[str, str]
    version: Count  # the highest that the node has
    members: dict[str, bytes]  # the certificates of the nodes that should be told, by name


class NewValues(NodeMessage):
    """Gives a node an assignment."""

    assignment: bytes


class Confirmation(NodeMessage):
    """A node's answer to that, once it has stored the assignment."""

    shown: dict[str, Any]  # the values that it now uses, as JSON data with secrets masked
    refused: str | None = None
    outranked_by: Count | None = None  # the version of a later value that the node has for one of the settings


class CatchUp(NodeMessage):
    """Asks for the assignments that are in force."""


class HeldAssignments(NodeMessage):
    """A node's answer to that."""

    assignments: list[bytes]
    is_current: bool  # the node has itself caught up since it started


PROPOSE = Topic("propose-settings", Proposal, Judgement)
ASSIGN = Topic("assign-settings", NewValues, Confirmation)
CATCH_UP = Topic("settings", CatchUp, HeldAssignments)
