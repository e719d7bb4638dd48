"""The errors that users see. Each message names the place, the cause and, where there is one, the remedy."""

import difflib
from collections.abc import Iterable, Mapping

from iceflow.model.printable import harmless_lines
from iceflow.model.secrets.redaction import redact

# Ends the message about a bad record, after a comma. It is cut off if the step skips or diverts such records already.
OR_SKIP = 'or give the step on_error="skip" to leave out such records'
ACCEPT_LOSS = "force the takeover with --accept-loss"
THEN_DROP = "(after `iceflow stop`, --upgrade --drop STEP can then change that)"  # follows "put it back"


class IceFlowError(Exception):
    """The base of every error that IceFlow raises on purpose. Its text has no secret or control character."""

    def __str__(self) -> str:
        return "\n".join(harmless_lines(redact(super().__str__())))


class ConfigError(IceFlowError):
    """A mistake in usage or configuration, found before anything ran. The command line exits with 2."""


class MissingChoice(ConfigError):
    """An app's `build` needs one of two parameters, and got neither. Commands list them as they do a required one."""

    def __init__(self, name: str, alternative: str) -> None:
        super().__init__(f"pass either {name} or {alternative}")
        self.name, self.alternative = name, alternative


class GraphError(ConfigError):
    """A flow that cannot run as it was wired. `actor` names the actor at fault, if there is just one."""

    def __init__(self, message: str, actor: str | None = None) -> None:
        super().__init__(message)
        self.actor = actor


class FlowError(IceFlowError):
    """A run failed. If user code raised an exception, that is the `__cause__`. The command line exits with 1."""


class ReaderLeft(FlowError):
    """A run stopped because nobody reads its standard output any more, as in `iceflow run ... | head`."""


class RecordError(IceFlowError):
    """A record, key or tag has a type that cannot be sent, or is beyond a documented limit."""


class BadRows(RecordError):
    """Some rows of a batch are bad. `errors` has the error of each, by its position. The text is the first one's."""

    def __init__(self, errors: Mapping[int, Exception]) -> None:
        super().__init__(str(next(iter(errors.values()))))
        self.errors = errors

    def __reduce__(self) -> tuple[type[RecordError], tuple[object, ...]]:
        return RecordError, self.args


class InputError(IceFlowError):
    """A source or sink met something that it cannot read or write."""


class StoreError(IceFlowError):
    """A state directory cannot be used: full, damaged, locked or too new."""


class OutdatedStore(StoreError):
    """Another instance has seen commits that a store lacks."""


class Malformed(ValueError):
    """Bytes from the network do not parse. This is routine: the receiver counts them and carries on."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """Return the end of a message about an unknown name. It suggests the closest valid name, or lists them all."""
    valid = sorted(choices)
    close = difflib.get_close_matches(word, valid, n=1, cutoff=0.5)
    return f"did you mean {close[0]!r}?" if close else f"valid here: {', '.join(valid) or 'nothing'}"
