"""`iceflow-node`, also called `iceflow node`: run one node of a distributed application as a daemon."""

import logging
import os
import signal
import threading
import time
from pathlib import Path

import click

from iceflow.cli.options import (
    PATH,
    backup_options,
    changing_options,
    http_option,
    key_options,
    public_option,
    running_options,
    target_options,
)
from iceflow.cli.output import log_to_stderr, report_writer
from iceflow.model.errors import ConfigError, nearest

_FINISH_SECONDS = 10.0  # how long the clean-up after the user's code may take
_EXIT_SECONDS = 2.0  # how long the interpreter may then take to exit
_REMINDER_SECONDS = 60.0  # how often the log says that the node is waiting for the clock


@click.command()
@target_options
@click.option("--name", required=True, metavar="NODE", help="This node's name, the same as in its keys.")
@click.option("--state", required=True, metavar="DIR", type=PATH, help="Where this node commits its work.")
@key_options
@click.option(
    "--listen",
    metavar="URI",
    multiple=True,
    help="Do the forwarding in this process, and accept peers and clients at unix:///path, tcp://host:port or "
    "udp://host:port. May be repeated.",
)
@click.option(
    "--peer",
    "peers",
    metavar="URI",
    multiple=True,
    help="Do the forwarding in this process, and keep a link to the daemon that listens at URI. May be repeated.",
)
@click.option("--actors", metavar="A,B/2", help="Host these actors or instances, whatever the config's `nodes:` says.")
@click.option("--spare", is_flag=True, help="Host only what no other node offers to.")
@click.option(
    "--label",
    "labels",
    metavar="LABEL",
    multiple=True,
    help="Say what this node has, such as gpu, for the steps that require it. May be repeated.",
)
@click.option("--workers", type=click.IntRange(1), metavar="N", help="How many workers a worker program has in all.")
@click.option("--until-done", is_flag=True, help="Exit when the whole flow is done.")
@changing_options
@backup_options
@running_options
@public_option
@http_option
def node(
    target: str,
    params: dict[str, str],
    name: str,
    state: Path,
    keys: Path | None,
    insecure: bool,
    forwarder: str | None,
    listen: tuple[str, ...],
    peers: tuple[str, ...],
    actors: str | None,
    spare: bool,
    labels: tuple[str, ...],
    workers: int | None,
    until_done: bool,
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
) -> None:
    """Run one node of an application. Nodes find each other by name, and may start in any order."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # until the daemon takes over, nothing needs closing
    # A node has no config to reload. It uses an empty handler because the user's subprocesses would inherit SIG_IGN.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)

    import asyncio
    import gc

    from iceflow.cluster.flowgraph.document import Offer
    from iceflow.cluster.membership.membership import Settings
    from iceflow.cluster.snapshots.directory import open_snapshot
    from iceflow.cluster.upgrading.starting import upgrade_request
    from iceflow.compile.overwriting import refuse_overwriting
    from iceflow.config.draft import parse_actor_list
    from iceflow.config.target import load_target
    from iceflow.io.views import host_id
    from iceflow.local.script import exiting
    from iceflow.local.script.heap import live_objects
    from iceflow.local.script.random_generators import NodeGenerators
    from iceflow.local.workers.children import unshared_loop
    from iceflow.migration import program_to_resume
    from iceflow.model.labels import all_of
    from iceflow.model.options import check_label
    from iceflow.monitor.http.address import listen_at
    from iceflow.net.security.keys import check_node
    from iceflow.node.daemon import Daemon, Launch, tune_interpreter
    from iceflow.runtime.callbacks import randomness
    from iceflow.runtime.diagnostics.trace import check_trace_file
    from iceflow.stream.protocol.names import app_prefix
    from iceflow.stream.session import choose_keys

    gc.freeze()  # so that the search for random generators below sees only objects that the user's code makes
    log_to_stderr(logging.INFO, f"%(asctime)s {name.replace('%', '%%')}: %(message)s")
    _check_links(forwarder, listen, peers)
    if keys is not None and not insecure:
        _wait_for_clock(keys)
    held = choose_keys(keys, insecure, "--keys DIR or --insecure")
    if actors is not None and spare:
        raise ConfigError("give either --actors or --spare: a spare node has no list")
    check_node(name)
    labels = all_of(map(check_label, labels))
    write_report = report_writer(report)
    listener = None if http is None else click.get_current_context().with_resource(listen_at(http))
    loaded = load_target(target, params, workers)
    program = program_to_resume(state, loaded.program).with_replicas(replicas)
    refuse_overwriting(program.actors, report, trace)
    if trace is not None:
        check_trace_file(trace)
    listed = None if spare else loaded.nodes.get(name)
    if actors is not None:
        listed = parse_actor_list(program.graph, [actors])
    elif listed is None and loaded.nodes and not spare and name not in loaded.labels:
        logging.getLogger("iceflow").warning(
            "`nodes:` does not name this node, so it takes only what is left over; %s", nearest(name, loaded.nodes)
        )
    reserved = {instance: host for host, instances in reversed([*loaded.nodes.items()]) for instance in instances}
    offer = Offer(listed, spare, all_of(labels, loaded.labels.get(name, ())))
    prefix, request, snapshot = app_prefix(app or loaded.app), upgrade_request(upgrade, drop), open_snapshot(restore)
    settings = Settings(
        prefix,
        name,
        offer,
        reserved,
        pid=os.getpid(),
        upgrade=request,
        restore=snapshot,
        failover_seconds=failover,
        named_nodes=loaded.named_nodes if name in loaded.named_nodes and actors is None else (),
        host=host_id(),
    )
    generators = [*randomness.global_generators(), *live_objects(randomness.is_generator_type)]
    launch = Launch(
        program.made_public() if public else program,
        settings,
        state.absolute(),
        held,
        forwarder,
        until_done=until_done,
        reports=report is not None,
        http=listener,
        trace=trace and trace.absolute(),
        listen=listen,
        peers=peers,
        on_starting=NodeGenerators(program, randomness.generators_among(generators), f"node {name}").begin,
    )
    daemon = Daemon(launch)
    tune_interpreter()
    try:
        try:
            with asyncio.Runner(loop_factory=unshared_loop) as runner:
                runner.run(daemon.run())
        finally:
            if daemon.report is not None:
                write_report(daemon.report)
            gc.unfreeze()
            forced_exit = _exit_after(_FINISH_SECONDS, 1)  # a callback that was abandoned may hold a file or a pool
            exiting.finish()
            forced_exit.cancel()
    except BaseException as error:
        code = 130 if isinstance(error, KeyboardInterrupt) else 2 if isinstance(error, ConfigError) else 1
        _exit_after(_EXIT_SECONDS, code)
        raise
    _exit_after(_EXIT_SECONDS, 0)


def _check_links(forwarder: str | None, listen: tuple[str, ...], peers: tuple[str, ...]) -> None:
    from iceflow.net.transport.address import parse_uri

    if forwarder is not None and (listen or peers):
        raise ConfigError(
            "give either --forwarder or --listen and --peer, with which the node is its own forwarder; "
            "to link it to another forwarder, name that with --peer"
        )
    for option, uris in (("--listen", listen), ("--peer", peers)):
        for uri in uris:
            try:
                address = parse_uri(uri, udp=True)
            except ConfigError as error:
                raise ConfigError(f"{option}: {error}") from None
            if address.protocol != "unix" and not address.port:
                raise ConfigError(f"{option}: {uri!r} needs a port other than 0, since peers must know it")


def _wait_for_clock(directory: Path) -> None:
    """Wait until the node's certificates have become valid.

    A host without a battery boots with its clock in the past, and corrects it later.
    """
    from iceflow.net.security.keys import load_keys

    keys = load_keys(directory / "keys" if (directory / "keys").is_dir() else directory)
    valid_from = max(keys.anchor.not_before, keys.own.not_before)
    warned_at = None
    while time.time() < valid_from:
        if warned_at is None or time.monotonic() - warned_at > _REMINDER_SECONDS:
            warned_at = time.monotonic()
            try:
                keys.check(time.time())
            except ConfigError as error:
                logging.getLogger("iceflow").warning("waiting for the clock: %s", error)
        time.sleep(0.5)


def _exit_after(seconds: float, code: int) -> threading.Timer:
    """End the process after `seconds`, unless the returned timer is cancelled.

    At exit, Python would wait for ever for a thread that the user's code left running, or for a blocked standard
    output.
    """
    timer = threading.Timer(seconds, os._exit, [code])
    timer.daemon = True
    timer.start()
    return timer
