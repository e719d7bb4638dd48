"""Gaps: records that an observer wanted and cannot have, and what to tell the user. `Subscriber` and `Ndn` use this."""

from typing import Literal, NamedTuple, TypeAlias

from iceflow.model.errors import ConfigError

Since: TypeAlias = Literal["start", "now"]
Missed: TypeAlias = Literal["fail", "drop"]

_GO_ON = 'To go on without them, give the reader missed="drop"'


class Gap(NamedTuple):
    """A place in a stream at which an observer could not go on from its position."""

    cause: Literal["earlier", "overtaken", "afresh", "older copy", "finished"]
    records: int  # how many are known to be missing. With the last three causes there may be more

    def describe(self, stream: str) -> str:
        counted = f"{self.records:,} record{' of' if self.records == 1 else 's of'} {stream}"
        rest = f"at least {counted}" if self.records else f"whatever else {stream} had sent"
        return {
            "earlier": f"{counted} had been sent and were gone before this reader came",
            "overtaken": f"{counted} were gone before they were read",
            "afresh": f"the writer has started afresh, and {rest} went with its earlier run",
            "older copy": f"the writer of {stream} has resumed from an older copy of its state",
            "finished": f"the writer's run has finished, and {rest} went with it",
        }[self.cause]

    def explain(self, stream: str) -> str:
        """Return the message for a reader that fails at this gap, with the remedies."""
        remedy = {
            "earlier": 'Give the writer a `retain` that keeps them, or give the reader since="now"',
            "overtaken": "Give the writer a `retain` that covers the time for which a reader may be behind or down",
            "afresh": "Give the writer a `state` directory and a `retain`, so that it continues its stream",
            "older copy": "What it sends now takes the place of other records. Put its current state back",
            "finished": "What `retain` keeps is served only while the writer's node runs, so run the writer with "
            "`iceflow-node`, which stays after the end",
        }[self.cause]
        return f"{self.describe(stream)}. {remedy}. {_GO_ON}"


def check_since_and_missed(since: object, missed: object) -> None:
    if since not in ("start", "now"):
        raise ConfigError(f'`since` is "start" or "now", not {since!r}')
    if missed not in ("fail", "drop"):
        raise ConfigError(f'`missed` is "fail" or "drop", not {missed!r}')
