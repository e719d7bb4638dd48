"""`iceflow run`: run a whole flow on this machine."""

import gc
import logging
from pathlib import Path
from typing import TYPE_CHECKING

import click

from iceflow.cli.options import (
    PATH,
    backup_options,
    changing_options,
    forwarder_option,
    http_option,
    public_option,
    running_options,
    target_options,
)
from iceflow.cli.output import interrupt_on_termination, log_to_stderr, report_writer
from iceflow.model.errors import FlowError, ReaderLeft

if TYPE_CHECKING:
    from iceflow.runtime.actors.program import Program


@click.command()
@target_options
@click.option("--workers", type=click.IntRange(1), default=1, metavar="N", help="The number of node processes.")
@click.option("--state", metavar="DIR", type=PATH, help="Keep the run here; running it again resumes.")
@forwarder_option("an embedded one on a private socket")
@changing_options
@backup_options
@running_options
@public_option
@http_option
@click.option("-v", "--verbose", is_flag=True, help="Log what the nodes do, and whom they await.")
def run(
    target: str,
    params: dict[str, str],
    workers: int,
    state: Path | None,
    forwarder: str | None,
    upgrade: bool,
    drop: tuple[str, ...],
    restore: Path | None,
    replicas: int,
    failover: float,
    app: str | None,
    public: bool,
    report: Path | None,
    trace: Path | None,
    http: str | None,
    verbose: bool,
) -> None:
    """Run a bundled app, a YAML file or a Python file on this machine."""
    gc.disable()  # the imports make many objects and almost no garbage, so collecting would waste time
    from iceflow.compile.overwriting import reads_standard_input, refuse_overwriting
    from iceflow.config.target import load_target
    from iceflow.local.progress_line import has_room_for_progress
    from iceflow.local.run import run_locally
    from iceflow.migration import program_to_resume
    from iceflow.monitor.http.address import listen_at

    gc.freeze()  # later collections, including the one at exit, then skip those objects
    gc.enable()
    log_to_stderr(logging.INFO if verbose else logging.WARNING)
    interrupt_on_termination()
    listener = None if http is None else click.get_current_context().with_resource(listen_at(http))
    loaded = load_target(target, params, workers)
    if report is not None:
        refuse_overwriting(loaded.program.actors, report, trace)
    program = program_to_resume(state, loaded.program)
    try:
        run_locally(
            program.made_public() if public else program,
            workers=workers,
            state=state,
            forwarder=forwarder,
            app=app or loaded.app,
            show_progress=has_room_for_progress(reads_standard_input=reads_standard_input(loaded.program.actors)),
            http=listener,
            trace=trace,
            upgrade=upgrade,
            drop=drop,
            restore=restore,
            replicas=replicas,
            failover=failover,
            on_report=report_writer(report),
        )
    except ReaderLeft:
        if _is_bounded(loaded.program) and not _writes_only_standard_output(loaded.program):
            raise FlowError(
                "the reader of standard output left before the flow was done, so its other outputs are incomplete"
            ) from None


def _is_bounded(program: "Program") -> bool:
    """Whether every source ends. Closing the output of an endless flow is a normal way to stop it."""
    from iceflow.operators.connectors.source import SourceActor

    return not any(isinstance(actor, SourceActor) and actor.source.endless for actor in program.actors.values())


def _writes_only_standard_output(program: "Program") -> bool:
    from iceflow.operators.connectors.sink import SinkActor
    from iceflow.runtime.actors.connectors import files_of

    sinks = [actor.sink for actor in program.actors.values() if isinstance(actor, SinkActor)]
    if len(sinks) == 1 and not files_of(sinks[0]):  # it is taken to be a user's sink that calls `print`
        return True
    return all(1 in files_of(sink) for sink in sinks)
