"""The state directory of `iceflow run`: the run's keys, and one directory for each node."""

import contextlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

from iceflow.cluster.flowgraph import facts_of
from iceflow.cluster.identity import Identity
from iceflow.model.errors import ConfigError
from iceflow.model.graph import Graph
from iceflow.net.keys import ANCHOR_VALID_FOR, Anchor, Keys, load_anchor
from iceflow.net.name import Name
from iceflow.node.files import NODE_STORE, RUN_FILE
from iceflow.store import StateDirectory, disk, open_store
from iceflow.stream.names import draw_run

log = logging.getLogger("iceflow")


class RunState:
    """Opens a locked state directory, and founds a run in it if it has none.

    Every node is given the run before any starts, so none has to look for it, and a node's store is never
    legitimately empty afterwards. `check` is called before a new run is made.
    """

    def __init__(self, path: Path, app: Name, graph: Graph, workers: int, durable: bool, check: Callable[[], None]):
        self._path = path
        self._durable = durable
        if (path / NODE_STORE).exists():
            raise ConfigError(f"{path} is the state of an iceflow-node; give the run its own directory")
        self._record = _read(path)
        if self._record is None and (path / "nodes").exists():
            raise disk.damaged(path, f"its file {RUN_FILE} is missing")
        self.resumed = self._record is not None and self._record["ready"]
        if not self.resumed:
            check()
            self._found(app, graph, workers)
        assert self._record is not None
        self.nodes: list[str] = self._record["nodes"]
        if len(self.nodes) != workers:
            log.warning("resuming on %d workers, as this run began: instances stay with their state", len(self.nodes))
        self._anchor = load_anchor(path / "anchor")

    def node_directory(self, node: str) -> Path:
        return self._path / "nodes" / node

    def issue(self, node: str) -> Keys:
        return self._anchor.issue(node, valid_for=ANCHOR_VALID_FOR)

    def note_forwarder(self, uri: str) -> None:
        """For the commands that are given this directory."""
        self._write(forwarder=uri)

    def _found(self, app: Name, graph: Graph, workers: int) -> None:
        random, nodes = Random(), [f"worker-{n}" for n in range(1, workers + 1)]
        self._record = None
        self._write(ready=False, nodes=nodes)
        for part in ("anchor", "keys", "nodes"):  # left by a start that was interrupted before anything ran
            shutil.rmtree(self._path / part, ignore_errors=True)
        anchor = Anchor.create(app)
        anchor.save(self._path / "anchor")
        anchor.issue("admin", admin=True, valid_for=ANCHOR_VALID_FOR).save(self._path / "keys")
        run = draw_run(time.time(), random)
        for node in nodes:
            identity = Identity.new(app, node, facts_of(graph), random)
            identity.run, identity.founder = run, nodes[0]
            with (
                StateDirectory(self.node_directory(node)) as directory,
                contextlib.closing(open_store(directory.path / NODE_STORE, durable=self._durable)) as store,
            ):
                identity.commit(store)
        self._write(ready=True)

    def _write(self, **changes: Any) -> None:
        self._record = (self._record or {}) | changes
        new = self._path / f"{RUN_FILE}.new"
        try:
            new.write_text(json.dumps(self._record))
            if self._durable:
                disk.flush(new)
            os.replace(new, self._path / RUN_FILE)
            if self._durable:
                disk.flush(self._path)
        except OSError as error:
            raise disk.unusable(self._path, error) from None


def _read(path: Path) -> dict[str, Any] | None:
    try:
        record = json.loads((path / RUN_FILE).read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise disk.damaged(path, f"{RUN_FILE}: {error}") from None
    if not (isinstance(record, dict) and type(record.get("ready")) is bool and type(record.get("nodes")) is list):
        raise disk.damaged(path, f"{RUN_FILE} does not describe a run")
    return record


def forwarder_of(state: Path) -> str:
    """The forwarder of the run that uses this directory."""
    record = _read(state) if state.is_dir() else None
    if record is None or "forwarder" not in record:
        raise ConfigError(f"{state} is not the --state of an `iceflow run`; for a daemon give --keys and --forwarder")
    return str(record["forwarder"])
