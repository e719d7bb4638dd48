"""The state directory of `iceflow run`: the run's keys, and one directory for each node."""

import contextlib
import json
import logging
import shutil
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from random import Random
from typing import Any

from iceflow.cluster.flowgraph.document import Flowgraph, Outcome, facts_of
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.codec.messages import fits
from iceflow.migration.format_1.reports import with_problems
from iceflow.model.errors import ConfigError, IceFlowError, StoreError
from iceflow.model.graph import Graph, differences
from iceflow.model.input_digests import InputDigest
from iceflow.net.packets.name import Name, stored_uri
from iceflow.net.security.keys import ANCHOR_VALID_FOR, Anchor, Keys, load_anchor
from iceflow.node.files import NODE_STORE, RUN_FILE
from iceflow.node.input_check import check_input, refuse_pipes
from iceflow.node.stored_secrets import has_secrets, scrub_node
from iceflow.runtime.actors.problems import LOSSES
from iceflow.runtime.actors.program import Program
from iceflow.store import StateDirectory, disk, open_store
from iceflow.store.directory import is_in_use
from iceflow.stream.protocol.names import draw_run

log = logging.getLogger("iceflow")

FORMAT_VERSION = 2

_SHAPES: dict[str, Any] = {"ready": bool, "nodes": [str], "facts": {str: str}, "report": dict | None}
_INPUTS = [(str, str, str, str, str)]  # a step, and the fields of an `InputDigest`


class RunState:
    """Opens a locked state directory, and founds a run in it if it has none. Refuses one of another flow.

    Every node is given the run before any starts, so none has to look for it, and a node's store is never
    legitimately empty afterwards.
    """

    def __init__(self, path: Path, app: Name, program: Program, workers: int, *, durable: bool) -> None:
        self.app = app
        self.durable = durable
        self._path = path
        if (path / NODE_STORE).exists():
            raise ConfigError(f"{path} is the state of an iceflow-node; give the run its own directory")
        self._record = _read(path)
        if not self._record and (path / "nodes").exists():
            raise disk.damaged(path, f"its file {RUN_FILE} is missing")
        facts = {"the application": stored_uri(app)} | facts_of(program.graph)
        if not self._record.get("ready"):
            for actor in program.actors:
                program.check(actor)
            self._record = {"format": FORMAT_VERSION, "facts": facts}
            self._found(program.graph, workers)
        elif found := differences(facts, self._record["facts"], "in the stored state"):
            raise ConfigError(f"{path} belongs to another flow: {found}. Run it as it was, or use a new directory")
        elif self._record.get("report") is None:
            _check_inputs(program, self._inputs_read())
            self._record |= {"format": FORMAT_VERSION, "facts": facts}  # `note_forwarder` stores them
        else:
            refuse_pipes(program)
            _check_inputs(program, self._record.get("inputs", []))
            if has_secrets(facts) and facts != self._record["facts"]:  # no node will start and do this itself
                for node in self._record["nodes"]:
                    scrub_node(self.node_directory(node), facts_of(program.graph), durable=durable)
                self._write(facts=facts)
        self.nodes: list[str] = self._record["nodes"]
        self.final_report: dict[str, Any] | None = self._record.get("report")
        if self.final_report is not None:
            report = self.final_report if "problems" in self.final_report else with_problems(self.final_report, program)
            self.final_report = report | {"problems": [p for p in report["problems"] if p["kind"] in LOSSES]}
        if len(self.nodes) != workers and self.final_report is None:
            log.warning(
                "resuming with --workers %d, as this run began: instances stay with their state", len(self.nodes)
            )
        try:
            self._anchor = load_anchor(path / "anchor")
        except ConfigError as error:
            raise disk.damaged(path, str(error).partition("; ")[0]) from None

    def node_directory(self, node: str) -> Path:
        return self._path / "nodes" / node

    def issue(self, node: str) -> Keys:
        return self._anchor.issue(node, valid_for=ANCHOR_VALID_FOR)

    def note_forwarder(self, uri: str) -> None:
        """For the commands that are given this directory."""
        self._write(forwarder=uri)

    def note_finished(self, report: dict[str, Any]) -> None:
        """Only a short cut: without it, the nodes start again and find that they are done."""
        gone = {name: node | {"pid": None, "alive": False} for name, node in report["nodes"].items()}
        if self.durable:
            with contextlib.suppress(StoreError):
                self._write(report=report | {"nodes": gone}, inputs=self._inputs_read())

    def _inputs_read(self) -> list[tuple[str, ...]]:
        """The inputs that no source will open again. A node reports by itself if its store cannot be used."""
        flowgraph = Flowgraph()
        for node in self._record["nodes"]:
            path = self.node_directory(node) / NODE_STORE
            with contextlib.suppress(StoreError):
                if path.exists():
                    with contextlib.closing(open_store(path, durable=self.durable)) as store:
                        identity = NodeIdentity.load(store)
                    if identity is not None and identity.flowgraph is not None:
                        flowgraph.merge(identity.flowgraph)
        return sorted(
            {
                (instance.actor, *read)
                for store, inputs in flowgraph.inputs.items()
                for instance, digests in inputs.items()
                for read in digests.values()
                if read.action or instance in flowgraph.outcomes.get(store, Outcome()).finished
            }
        )

    def _found(self, graph: Graph, workers: int) -> None:
        app, random, nodes = self.app, Random(), [f"worker-{n}" for n in range(1, workers + 1)]
        self._write(ready=False, nodes=nodes)
        for part in ("anchor", "keys", "nodes"):  # left by a start that was interrupted before anything ran
            shutil.rmtree(self._path / part, ignore_errors=True)
        anchor = Anchor.create(app)
        try:
            anchor.save(self._path / "anchor", durable=self.durable)
            anchor.issue("admin", admin=True, valid_for=ANCHOR_VALID_FOR).save(
                self._path / "keys", durable=self.durable
            )
        except ConfigError as error:
            raise disk.unusable(self._path, error.__context__ or error) from None
        run = draw_run(time.time(), random)
        for node in nodes:
            identity = NodeIdentity.new(app, node, facts_of(graph), random)
            identity.run, identity.founder = run, nodes[0]
            with (
                StateDirectory(self.node_directory(node), durable=self.durable) as directory,
                contextlib.closing(open_store(directory.path / NODE_STORE, durable=self.durable)) as store,
            ):
                identity.commit(store)
        self._write(ready=True)

    def _write(self, **changes: Any) -> None:
        self._record |= changes
        try:
            disk.replace_file(self._path / RUN_FILE, json.dumps(self._record).encode(), durable=self.durable)
        except OSError as error:
            raise disk.unusable(self._path, error) from None


def _check_inputs(program: Program, inputs: Iterable[Sequence[str]]) -> None:
    for step, *read in inputs:
        check_input(program, step, InputDigest(*read))


def _read(path: Path) -> dict[str, Any]:
    """Empty if there is no run."""
    try:
        record = json.loads((path / RUN_FILE).read_bytes())
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise disk.unusable(path, error) from None
    except ValueError as error:
        raise disk.damaged(path, f"{RUN_FILE}: {error}") from None
    if type(record) is not dict or type(record.get("format")) is not int:
        raise disk.damaged(path, f"{RUN_FILE} does not describe a run")
    if record["format"] > FORMAT_VERSION:
        raise disk.too_new(path / RUN_FILE, record["format"], FORMAT_VERSION)
    shaped = all(fits(record.get(key), shape) for key, shape in _SHAPES.items())
    if not (shaped and record["nodes"] and fits(record.get("inputs", []), _INPUTS)):
        raise disk.damaged(path, f"{RUN_FILE} does not describe a run")
    return record


def forwarder_of(state: Path) -> str:
    """The forwarder of the run that is under way in this directory."""
    record = _read(state) if state.is_dir() else {}
    if "forwarder" not in record:
        raise ConfigError(f"{state} is not the --state of an `iceflow run`; for a daemon give --keys and --forwarder")
    if record.get("report") is not None:
        raise IceFlowError(f"the run in {state} has finished")
    if not is_in_use(state):
        raise IceFlowError(f"the run in {state} is not under way; `iceflow run` with that --state resumes it")
    return str(record["forwarder"])
