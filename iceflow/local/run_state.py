"""The state directory of `iceflow run`: starting a run in it, and deciding whether a stored run may be resumed."""

import contextlib
import logging
import shutil
import time
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from iceflow.cluster.flowgraph.document import Flowgraph, Outcome
from iceflow.cluster.flowgraph.identity import AS_IT_WAS, NodeIdentity, require_same_flow
from iceflow.cluster.snapshots.description import WholeSnapshot, begin_from, require_begun_from
from iceflow.cluster.upgrading.starting import UpgradeRequest, plan_upgrade_of, prepare_start
from iceflow.codec.messages import encode
from iceflow.local.stored_nodes import load_identities, save_identity
from iceflow.migration import migrate_run
from iceflow.model.errors import ConfigError, IceFlowError, StoreError
from iceflow.model.graph import Graph
from iceflow.model.resuming.fingerprint import Fingerprint
from iceflow.model.resuming.input_digests import InputDigest
from iceflow.net.packets.name import Name, stored_uri
from iceflow.net.security.keys import ANCHOR_VALID_FOR, Anchor, Keys, load_anchor
from iceflow.node.checks import check_input, refuse_pipes
from iceflow.runtime.actors.problems import LOSSES
from iceflow.runtime.actors.program import Program
from iceflow.store import StateDirectory, disk
from iceflow.store.directory import is_in_use
from iceflow.store.layout import NODE_STORE, RUN_FILE, RunFile, RunSummary
from iceflow.stream.protocol.names import draw_run

log = logging.getLogger("iceflow")

_HAS_FINISHED = "That run has finished, so there is nothing to upgrade. Run it as it was, or use a new directory"


class RunState:
    """The run in a locked state directory. Opening it starts a run if there is none, and refuses one of another flow.

    Every node's store is given the run's id before any node starts. So no node has to look for the run, and a node
    that finds its store empty knows that it has lost it.
    """

    def __init__(
        self,
        directory: StateDirectory,
        app: Name,
        program: Program,
        workers: int,
        *,
        durable: bool,
        upgrade: UpgradeRequest | None = None,
        restore: WholeSnapshot | None = None,
    ) -> None:
        self._upgrade, self._restore = upgrade, restore
        self.app = app
        self.durable = durable
        self.path = path = directory.path
        if (path / NODE_STORE).exists():
            raise ConfigError(f"{path} is the state of an iceflow-node; give the run its own directory")
        migrate_run(directory, app, program, check_finished=partial(refuse_pipes, program))
        stored = RunFile.load(path)
        if stored is None and (path / "nodes").exists():
            raise disk.damaged(path, f"its file {RUN_FILE} is missing")
        self.is_resumed = stored is not None and stored.ready
        if stored is not None and stored.ready:
            self._file = stored
            self._resume(program, workers)
        else:
            for actor in program.actors if restore is None else ():  # restored steps go on, and check when they open
                program.check(actor)
            self._start(program.graph, workers)
            if upgrade is not None and restore is None:
                log.warning("%s held no run to upgrade, so a new one begins", path)
        self.nodes = self._file.nodes
        try:
            self._anchor = load_anchor(path / "anchor")
        except ConfigError as error:
            raise disk.damaged(path, str(error).partition("; ")[0]) from None

    @property
    def final_report(self) -> dict[str, Any] | None:
        """The report of a run that has finished. Of its problems, only lost records still matter."""
        report = self._file.report
        return report and report | {"problems": [found for found in report["problems"] if found["kind"] in LOSSES]}

    def issue(self, node: str) -> Keys:
        return self._anchor.issue(node, valid_for=ANCHOR_VALID_FOR)

    def note_forwarder(self, uri: str) -> None:
        """Store where the forwarder is, for commands such as `iceflow status --state`."""
        self._file.forwarder = uri
        self._save()

    def note_finished(self, report: dict[str, Any]) -> None:
        """Store the final report. If that fails, the next start runs the nodes, and they find that they are done."""
        if self.durable:
            stopped = {name: node | {"pid": None, "alive": False} for name, node in report["nodes"].items()}
            self._file.report, self._file.inputs = report | {"nodes": stopped}, _inputs_read(self._identities())
            with contextlib.suppress(StoreError):
                self._save()

    def _resume(self, program: Program, workers: int) -> None:
        file, fingerprint = self._file, Fingerprint.of(program.graph)
        ours, stored = ({"the application": app} for app in (stored_uri(self.app), file.application))
        require_same_flow(self.path, ours, stored, AS_IT_WAS)
        identities = self._identities() if file.report is None or self._restore is not None else []
        for identity in identities:
            if self._restore is not None:
                require_begun_from(self._restore, identity, self.path)
        if file.report is not None:
            require_same_flow(self.path, fingerprint.facts(), file.fingerprint.facts(), _HAS_FINISHED)
            refuse_pipes(program)
            for step, read in file.inputs:
                check_input(program, step, read, run_has_finished=True)
            return
        self._prepare_nodes(program, fingerprint, identities)
        file.fingerprint = fingerprint
        if self._restore is not None:
            log.warning("%s has been restored from this snapshot before, and resumes from where it has got", self.path)
        if len(file.nodes) != workers:
            log.warning(
                "resuming with --workers %d, as this run began: instances stay with their state", len(file.nodes)
            )

    def _prepare_nodes(self, program: Program, fingerprint: Fingerprint, identities: list[NodeIdentity]) -> None:
        """Put the flow into the nodes' identities. None is changed unless all checks pass."""
        before, inputs = [encode(identity) for identity in identities], _inputs_read(identities)
        for identity in identities:
            prepare_start(identity, fingerprint, self._upgrade, time.time(), self.path)
        if identities and (proposal := identities[0].proposal) is not None:
            upgrade = plan_upgrade_of(identities[0], fingerprint, proposal.drop)
            renamed = {old: name for name, old in upgrade.kept.items()}
            inputs = [(renamed[step], read) for step, read in inputs if step in renamed]
            for step in upgrade.started:
                program.check(step)
        for step, read in inputs:
            check_input(program, step, read)
        for identity, stored in zip(identities, before, strict=True):
            if encode(identity) != stored:
                save_identity(self.path, identity, durable=self.durable)

    def _identities(self) -> list[NodeIdentity]:
        return load_identities(self.path, self._file.nodes, durable=self.durable)

    def _start(self, graph: Graph, workers: int) -> None:
        app, path, durable, random = self.app, self.path, self.durable, Random()
        nodes = [f"worker-{n}" for n in range(1, workers + 1)]
        identities = [NodeIdentity.new(app, node, graph, random) for node in nodes]
        for identity in identities:
            if self._restore is not None:
                begin_from(self._restore, identity, self._upgrade, time.time())
        self._file = RunFile(application=stored_uri(app), fingerprint=Fingerprint.of(graph), nodes=nodes, ready=False)
        self._save()
        for part in ("anchor", "keys", "nodes"):  # left by a start that was interrupted before anything ran
            shutil.rmtree(path / part, ignore_errors=True)
        anchor = Anchor.create(app)
        try:
            anchor.save(path / "anchor", durable=durable)
            anchor.issue("admin", admin=True, valid_for=ANCHOR_VALID_FOR).save(path / "keys", durable=durable)
        except ConfigError as error:
            raise disk.unusable(path, error.__context__ or error) from None
        run = draw_run(time.time(), random)
        for identity in identities:
            identity.enter_run(run, nodes[0], identity.origin)
            save_identity(path, identity, durable=durable)
        self._file.ready = True
        self._save()

    def _save(self) -> None:
        self._file.save(self.path, durable=self.durable)


def _inputs_read(identities: list[NodeIdentity]) -> list[tuple[str, InputDigest]]:
    """Return the digests of the inputs that finished instances and actions have read, each with its step's name.

    A source checks its input for changes when it resumes. These will not resume, so the caller has to check them.
    """
    flowgraph = Flowgraph()
    for identity in identities:
        if identity.flowgraph is not None:
            flowgraph.merge(identity.flowgraph)
    return sorted(
        {
            (instance.actor, read)
            for store, inputs in flowgraph.inputs.items()
            if (outcome := flowgraph.outcomes.get(store, Outcome())).edition == identities[0].edition
            for instance, digests in inputs.items()
            for read in digests.values()
            if read.action or instance in outcome.finished
        }
    )


def forwarder_of(state: Path) -> str:
    """Return the URI of the forwarder of the run that is under way in this directory."""
    run = RunSummary.load(state) if state.is_dir() else None
    if run is None or run.forwarder is None:
        raise ConfigError(f"{state} is not the --state of an `iceflow run`; for a daemon give --keys and --forwarder")
    if run.report is not None:
        raise IceFlowError(f"the run in {state} has finished")
    if not is_in_use(state):
        raise IceFlowError(f"the run in {state} is not under way; `iceflow run` with that --state resumes it")
    return run.forwarder
