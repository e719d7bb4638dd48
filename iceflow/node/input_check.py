"""Refusing to resume a run, or to return its results again, once input that it has read to the end has changed.

A source that is still reading needs no such check: it finds a change by itself, when it opens at its stored position.
"""

from contextlib import suppress

from iceflow.io.files.lines import Lines
from iceflow.model.errors import ConfigError
from iceflow.model.input_digests import InputDigest, reading_options_of
from iceflow.operators.connectors.source import SourceActor
from iceflow.runtime.actors.program import Program


def check_input(program: Program, step: str, read: InputDigest) -> None:
    """Raise `ConfigError` if the input of `step` on this host differs from what was `read`. Removed files are fine."""
    actor = program.actors[step]
    source = actor.source if isinstance(actor, SourceActor) else Lines(read.files).as_source()
    if not read.action and (options := reading_options_of(source)) != read.options:
        raise ConfigError(
            f"{step!r} has read its {read.subject} with {read.options}, and now has {options}. "
            f"Run it as it was, or use a new state directory"
        )
    now = None
    with suppress(ConfigError):
        now = source.input_digest()
    if now not in (None, read.digest):
        raise ConfigError(
            f"the {read.subject} of {step!r} has changed since this run read it. "
            f"Put the input back as it was, or use a new state directory"
        )


def refuse_pipes(program: Program) -> None:
    """Raise `ConfigError` if a finished run read a pipe, since nothing tells whether that holds the same input now."""
    for step, actor in program.actors.items():
        if isinstance(actor, SourceActor) and actor.source.is_pipe():
            raise ConfigError(
                f"this run has finished, and its results are for what {step!r} read from its pipe or standard input "
                f"then. To read that again, use a new state directory"
            )
