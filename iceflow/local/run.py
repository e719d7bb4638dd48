"""`iceflow run` and `Flow.run`: setting up a whole application on this machine, with one process for each node."""

import contextlib
import logging
import socket
import tempfile
from collections.abc import Callable, Collection
from datetime import timedelta
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from iceflow.cluster.flowgraph.document import Offer
from iceflow.cluster.membership.membership import Settings
from iceflow.cluster.plan.placement import spread
from iceflow.cluster.snapshots.description import WholeSnapshot
from iceflow.cluster.snapshots.directory import open_snapshot
from iceflow.cluster.upgrading.starting import upgrade_request
from iceflow.compile.overwriting import refuse_overwriting
from iceflow.config.failover import parse_failover
from iceflow.forwarder import serve
from iceflow.forwarder.pipelines import Limits
from iceflow.local.progress_line import ProgressLine
from iceflow.local.run_state import RunState
from iceflow.local.supervisor import Supervisor
from iceflow.local.workers.children import ChildWork, no_forks
from iceflow.local.workers.launcher import WorkerLauncher
from iceflow.local.workers.sockets import listen
from iceflow.model.errors import ConfigError, StoreError
from iceflow.model.limits import DEFAULT_FAILOVER_SECONDS
from iceflow.model.options import check_replicas
from iceflow.monitor.health import log_losses
from iceflow.net.transport.address import parse_uri
from iceflow.node.daemon import Launch
from iceflow.node.live_page import ReportFile
from iceflow.runtime.actors.program import Program
from iceflow.runtime.diagnostics.trace import TraceFile, check_trace_file
from iceflow.store import StateDirectory, disk
from iceflow.store.layout import node_directory
from iceflow.stream.protocol.names import app_prefix
from iceflow.stream.pubsub.local_runs import SCRATCH_PREFIX, LocalRun, announce

log = logging.getLogger("iceflow")

MAX_WORKERS = 256
_CACHE_BYTES = 8 * 2**20  # for the embedded forwarder; on one machine a cache miss costs little
_SOCKET_DIRECTORY_BYTES = 80  # a longer path leaves no room for a socket's name


def run_locally(
    program: Program,
    *,
    workers: int = 1,
    state: str | PathLike[str] | None = None,
    timeout: float | None = None,
    forwarder: str | None = None,
    app: str | None = None,
    show_progress: bool = False,
    http: socket.socket | None = None,
    trace: str | PathLike[str] | None = None,
    upgrade: bool = False,
    drop: Collection[str] = (),
    restore: str | PathLike[str] | None = None,
    replicas: int = 1,
    failover: float | str | timedelta = DEFAULT_FAILOVER_SECONDS,
    on_report: Callable[[dict[str, Any]], None] = lambda report: None,
) -> dict[str, Any]:
    """Run the program until it ends or is stopped, and return the report. `on_report` gets that even if the run fails.

    Without `state`, commits go to a temporary directory and are not flushed, which is enough to survive a killed node.
    `http` is a listening socket for the live page. A new run starts its `trace` afresh, and a resumed one appends.
    """
    _check_arguments(workers, timeout, forwarder)
    program, failover_seconds = program.with_replicas(check_replicas(replicas)), parse_failover(failover)
    trace = None if trace is None else _checked_trace(program, trace)
    request, snapshot = upgrade_request(upgrade, drop), open_snapshot(restore)
    if request is not None and state is None and snapshot is None:
        raise ConfigError("--upgrade goes on with stored state, and so needs --state or --restore")
    prefix = app_prefix(app or program.graph.name)
    with contextlib.ExitStack() as stack:
        scratch = [_temporary(stack)]
        if state is None:
            stack.push(_advise_on_temporary_state)
        path = scratch[0] / "state" if state is None else Path(state).absolute()
        with no_forks:
            directory = stack.enter_context(StateDirectory(path, durable=state is not None))
            durable = state is not None
            run = RunState(directory, prefix, program, workers, durable=durable, upgrade=request, restore=snapshot)
        if run.final_report is not None:
            log.warning("the run in %s has finished already; to run the flow again, use a new state directory", state)
            log_losses(run.final_report)
            on_report(run.final_report)
            return run.final_report
        if trace is not None:
            TraceFile(trace, "", afresh=not run.is_resumed).close()
        embedded, listeners = None, {}
        if forwarder is None:
            if len(bytes(scratch[0])) > _SOCKET_DIRECTORY_BYTES:
                scratch.append(_temporary(stack, "/tmp"))
            listener = stack.enter_context(listen(scratch[-1] / "nfd.sock"))
            forwarder = f"unix://{listener.getsockname()}"
            embedded = ChildWork(partial(serve, [listener], limits=Limits(cache_bytes=_CACHE_BYTES)))
            if len(run.nodes) > 1:
                listeners = {node: stack.enter_context(listen(scratch[-1] / f"{node}.sock")) for node in run.nodes}
        run.note_forwarder(forwarder)
        local_run = LocalRun(scratch[0], forwarder, embedded=embedded is not None)
        with no_forks:
            stack.enter_context(announce(local_run, run.issue("listener")))
        launches = _launches(program, run, local_run, trace, snapshot, failover_seconds)
        launcher = stack.enter_context(WorkerLauncher(program, launches, scratch, listeners))
        progress = stack.enter_context(contextlib.closing(ProgressLine())) if show_progress else None
        page = ReportFile(http, scratch[0] / "report.json") if http is not None else None
        supervisor = Supervisor(launcher, embedded, progress, page)
        try:
            supervisor.supervise(timeout)
        finally:
            supervisor.stop()
            report = supervisor.report()
            log_losses(report)
            on_report(report)
        if report["done"]:
            run.note_finished(report)
        else:
            log.warning("the run has been stopped; start it again to resume it, with --upgrade if the flow has changed")
    return report


def _check_arguments(workers: int, timeout: float | None, forwarder: str | None) -> None:
    if type(workers) is not int or not 1 <= workers <= MAX_WORKERS:
        raise ConfigError(f"workers is a number from 1 to {MAX_WORKERS}, not {workers!r}")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise ConfigError(f"timeout is a number of seconds, or None, not {timeout!r}")
    if forwarder is not None:
        parse_uri(forwarder)


def _checked_trace(program: Program, trace: object) -> Path:
    if not isinstance(trace, str | PathLike):
        raise ConfigError(f"trace is the path of a file, or None, not {trace!r}")
    refuse_overwriting(program.actors, trace=Path(trace))
    check_trace_file(Path(trace))
    return Path(trace).absolute()


def _launches(
    program: Program,
    run: RunState,
    local_run: LocalRun,
    trace: Path | None,
    snapshot: WholeSnapshot | None,
    failover_seconds: float,
) -> dict[str, Launch]:
    hosts, launches = spread(program.graph, run.nodes, {}), {}
    with no_forks:
        keys = {node: run.issue(node) for node in run.nodes}
    for node in run.nodes:
        offer = Offer(tuple(instance for instance, host in hosts.items() if host == node))
        launches[node] = Launch(
            program,
            Settings(run.app, node, offer, hosts, enrolled=True, restore=snapshot, failover_seconds=failover_seconds),
            node_directory(run.path, node),
            keys[node],
            local_run.forwarder,
            durable=run.durable,
            # Stored objects may be served through a shared forwarder after a resume, so those are encrypted too.
            encrypts=run.durable or not local_run.embedded,
            certificates=[other.certificate for other in keys.values()],
            trace=trace,
            local_run=local_run,
        )
    return launches


def _temporary(stack: contextlib.ExitStack, parent: str | None = None) -> Path:
    try:
        directory = tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise disk.unusable(Path(parent or "$TMPDIR"), error) from None
    return Path(stack.enter_context(directory))


def _advise_on_temporary_state(kind: object, error: BaseException | None, trace: object) -> None:
    """Replace the advice in a `StoreError`, which assumes a state directory that the user has chosen."""
    if isinstance(error, StoreError) and not isinstance(error, disk.TooManyFiles):
        cause = str(error).rpartition("; ")[0] or error
        raise StoreError(f"{cause}; a run without --state commits under $TMPDIR, so set that, or give --state")
