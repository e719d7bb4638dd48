"""Checks before an actor runs: whether it could run on this host, and whether the input that it read is unchanged.

An actor's `check()` is user code, and may take long, for example to reach a server. So checks run one at a time on a
worker thread, while the node goes on answering. The thread is started only when there is something to check.

A run may not resume, or return its results again, once input that it has read to the end has changed. A source that is
still reading needs no such check: it finds a change by itself, when it opens at its stored position.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from iceflow.io.files.lines import Lines
from iceflow.io.host_flags import checking_only
from iceflow.io.views import view_of
from iceflow.model.errors import THEN_DROP, ConfigError, IceFlowError
from iceflow.model.resuming.input_digests import InputDigest, reading_options_of
from iceflow.operators.connectors.source import SourceActor
from iceflow.runtime.actors.program import Program
from iceflow.runtime.actors.worker import Worker

T = TypeVar("T")

_MAX_REASON_CHARACTERS = 1000


class ActorChecks:
    """Runs checks, and calls back on the node's own thread, unless it has been closed meanwhile."""

    def __init__(
        self, program: Program, new_worker: Callable[[str], Worker], halt: Callable[[IceFlowError], None]
    ) -> None:
        self._program = program
        self._new_worker = new_worker
        self._halt = halt
        self._workers: dict[str, Worker] = {}
        self._closed = False

    def require(self, actors: Sequence[str], passed: Callable[[], None], *, will_run: bool) -> None:
        """Call `passed` if all `actors` pass their checks, and otherwise halt the node.

        Without `will_run`, the checks must leave alone what another node may be using, such as a sink's files.
        """

        def check() -> None:
            with contextlib.nullcontext() if will_run else checking_only():
                for actor in actors:
                    self._program.check(actor)

        self._submit(check, lambda _: passed())

    def explain(self, actors: Sequence[str], done: Callable[[dict[str, str]], None]) -> None:
        """Call `done` with the reason for each of `actors` that fails its check."""
        self._submit(lambda: {actor: why for actor in actors if (why := self._why_unable(actor))}, done)

    def find_views(self, done: Callable[[dict[str, str]], None], actors: Sequence[str]) -> None:
        """Call `done` with this host's view of each of `actors` that uses outside data.

        This may read large files, so it has a thread of its own. A takeover waits for `explain`, and only briefly.
        """

        def find() -> dict[str, str]:
            return {name: view for name in actors if (view := view_of(self._program.actors[name]))}

        self._submit(find, done, "views")

    def close(self) -> None:
        self._closed = True
        for worker in self._workers.values():
            worker.close()

    def _why_unable(self, actor: str) -> str | None:
        try:
            with checking_only():
                self._program.actors[actor].check()
        except BaseException as error:  # even SystemExit only means that the actor cannot run here
            return str(error)[:_MAX_REASON_CHARACTERS] or type(error).__name__
        return None

    def _submit(self, job: Callable[[], T], done: Callable[[T], None], thread: str = "check") -> None:
        if thread not in self._workers:
            self._workers[thread] = self._new_worker(thread)
        self._workers[thread].submit(job, lambda result: None if self._closed else done(result), self._on_failed)

    def _on_failed(self, error: BaseException) -> None:
        if not isinstance(error, IceFlowError):
            raise error
        if not self._closed:
            self._halt(error)


def check_input(program: Program, step: str, read: InputDigest, *, run_has_finished: bool = False) -> None:
    """Raise `ConfigError` if the input of `step` on this host differs from what was `read`. Removed files are fine."""
    actor = program.actors[step]
    was = "as it was" if run_has_finished or read.action else f"as it was {THEN_DROP}"
    source = actor.source if isinstance(actor, SourceActor) else Lines(read.files).as_source()
    if not read.action and (options := reading_options_of(source)) != read.options:
        raise ConfigError(
            f"{step!r} has read its {read.subject} with {read.options}, and now has {options}. "
            f"Run it {was}, or use a new state directory"
        )
    now = None
    with contextlib.suppress(ConfigError):
        now = source.input_digest()
    if now is not None and str(now) != read.digest:
        raise ConfigError(
            f"the {read.subject} of {step!r} has changed since this run read it. "
            f"Put the input back {was}, or use a new state directory"
        )


def refuse_pipes(program: Program) -> None:
    """Raise `ConfigError` if a finished run read a pipe, since nothing tells whether that holds the same input now."""
    for step, actor in program.actors.items():
        if isinstance(actor, SourceActor) and actor.source.is_pipe():
            raise ConfigError(
                f"this run has finished, and its results are for what {step!r} read from its pipe or standard input "
                f"then. To read that again, use a new state directory"
            )
