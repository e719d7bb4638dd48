"""The inquiry for a key's state."""

from iceflow.cluster.inquiries import Topic
from iceflow.codec.messages import Count, NodeMessage
from iceflow.runtime.diagnostics.key_state import KeyReading


class KeyQuestion(NodeMessage):
    """Asks those of a step's instances with these numbers that the node hosts."""

    step: str
    key: bytes  # as the user wrote it
    instances: list[Count]


class KeyAnswer(NodeMessage):
    """An instance that is not among the `readings` is not on that node, has not started, or is in a long turn."""

    readings: dict[Count, KeyReading]  # by the instance's number
    unsuitable: str | None = None  # why the step has no state to show for any key
    failure: str | None = None  # why this key's state cannot be shown


KEY_STATE = Topic("key-state", KeyQuestion, KeyAnswer)
