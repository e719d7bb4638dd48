"""Converting the directory of an `iceflow run`, or of a node, from format 1.

That covers the run's file and its final report, each node's identity, the secrets in its store, and file modes.

In place of a fingerprint, format 1 stored the facts of the flow's outline. Those lack the steps' options, so converted
state adopts the options of the flow that resumes it. They also hold the flow's passwords and tokens, which must neither
be compared nor shown.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import msgpack
import msgspec

from iceflow.cluster.flowgraph.document import Flowgraph
from iceflow.cluster.flowgraph.identity import IDENTITY_KEY, NodeIdentity, facts_of_node, require_same_flow
from iceflow.io.files.paths import find_inputs
from iceflow.io.files.reading.inventory import Inventory
from iceflow.io.files.reading.source import FileSource
from iceflow.migration.format_1.instances import losses_in_counters
from iceflow.migration.format_1.plans import convert_plan
from iceflow.model.errors import ConfigError, InputError
from iceflow.model.graph import Graph, InstanceId
from iceflow.model.resuming.fingerprint import PARAMETER, Fingerprint
from iceflow.model.secrets.patterns import MASK
from iceflow.model.secrets.redaction import separate
from iceflow.monitor.health import loss_problems
from iceflow.net.packets.name import Name, stored_uri
from iceflow.runtime.actors.failure import explain
from iceflow.runtime.actors.problems import loss_rows
from iceflow.runtime.actors.program import Program
from iceflow.state.actor_state import State
from iceflow.store import StateDirectory, open_store
from iceflow.store.journaled import erase_old_values
from iceflow.store.layout import INSTANCE_STORE, NODE_STORE, RunFile, RunSummary, instance_directory, node_directory

# Format 1 left these open to other users. Anything else in the directory may be the user's own.
_RUN_STATE = ("anchor", "collected", "keys", "nodes", "run.json.new")
_NODE_STATE = ("instances", NODE_STORE, f"{NODE_STORE}-wal", f"{NODE_STORE}-shm", f"{NODE_STORE}-commits")
CONVERT_FIRST = (
    "Run it as it was, or use a new directory. To change the flow and keep its state, first run it as it was with this "
    "release, which converts the state; then --upgrade can change it"
)
_ERASED_FAILURE = b"the text of this failure was erased, since it may have held a password"


class _Format1RunFile(RunSummary):
    facts: dict[str, str] = msgspec.field(default_factory=dict)


def stored_outline(path: Path) -> Mapping[str, str]:
    """Return the outline of the flow whose run or node has this directory, whether or not that has been converted."""
    if (run := _Format1RunFile.load(path)) is not None:
        return run.facts if run.format == 1 or not (file := RunFile.load(path)) else file.fingerprint.outline()
    if not (path / NODE_STORE).exists():
        return {}
    with StateDirectory(path):  # a node that is running keeps its store to itself
        identity = _stored_identity(path)
    return identity.fingerprint.outline() if isinstance(identity, NodeIdentity) else (identity or {}).get("facts", {})


def convert_run(directory: StateDirectory, app: Name, program: Program, check_finished: Callable[[], None]) -> None:
    """The run file is converted last. So while that is in format 1, the nodes may still be too."""
    path, old = directory.path, _Format1RunFile.load(directory.path)
    if old is not None and old.format != 1:
        old = None
    with ExitStack() as stack:
        nodes = []
        if old is not None and old.ready:
            _check_facts(path, program.graph, {"the application": stored_uri(app)}, old.facts)
            if old.report is not None:
                check_finished()
            for node in old.nodes:
                nodes.append(stack.enter_context(StateDirectory(node_directory(path, node))))
                check_node(nodes[-1].path, app, node, program)
        stack.enter_context(directory.converting(private=_RUN_STATE))
        for node_state in nodes:
            convert_node(node_state, program)
        if old is not None:
            RunFile(
                application=stored_uri(app),
                fingerprint=Fingerprint.of(program.graph),
                nodes=old.nodes,
                ready=old.ready,
                forwarder=old.forwarder,
                report=old.report and with_problems(old.report, program),
            ).save(path, durable=True)


def with_problems(report: dict[str, Any], program: Program) -> dict[str, Any]:
    """Add `problems` to a final report of format 1, which counted lost records only in its counters."""
    losses = [
        (row["node"], loss_rows(losses_in_counters(program, actor, row["counters"])))
        for actor, figures in report["actors"].items()
        for row in (*figures["instances"], *figures.get("retired", ()))
    ]
    return report | {"problems": loss_problems(losses)}


def check_node(path: Path, app: Name, node: str, program: Program) -> None:
    """Raise unless this node may resume the state in `path`. No row of any store is changed."""
    old = _stored_identity(path)
    if isinstance(old, NodeIdentity):  # an interrupted conversion has adopted a flow's options, and all must have those
        old.resume_as(app, node, program.graph)
    elif old is not None:
        stored = facts_of_node(old["app"], old["node"]) | old["facts"]
        _check_facts("the state directory", program.graph, facts_of_node(app, node), stored)
        for instance in map(InstanceId._make, old["started"]):
            try:
                _check_input(instance_directory(path, instance), program, instance)
            except (InputError, ConfigError) as error:
                raise explain(InputError(str(error)), instance, node)[0] from None


def convert_node(directory: StateDirectory, program: Program) -> None:
    store_path = directory.path / NODE_STORE
    with directory.converting(private=_NODE_STATE):
        if isinstance(old := _stored_identity(directory.path), dict):
            with closing(open_store(store_path, durable=True)) as store:
                _identity(old, Fingerprint.of(program.graph)).commit(store)
        if store_path.exists():
            erase_old_values(store_path)  # the replaced rows hold secrets


def _stored_identity(path: Path) -> NodeIdentity | dict[str, Any] | None:
    """Return the node's identity, if it has one. An identity of format 1 is returned as a dict."""
    if not (path / NODE_STORE).exists():
        return None
    with closing(open_store(path / NODE_STORE, durable=True)) as store:
        row = store.get(IDENTITY_KEY)
        fields = msgpack.unpackb(row, use_list=False, strict_map_key=False) if row else {}
        return fields if "facts" in fields else NodeIdentity.load(store)


def _identity(old: dict[str, Any], fingerprint: Fingerprint) -> NodeIdentity:
    identity = msgspec.convert(old | {"fingerprint": fingerprint, "received": dict(old["received"])}, NodeIdentity)
    if old["run"] is not None:
        identity.enter_run(old["run"], old["founder"])
    convert_plan(identity)
    if identity.flowgraph is not None and any(MASK in value for value in fingerprint.facts().values()):
        identity.flowgraph = _without_failure_texts(identity.flowgraph)
    return identity


def _without_failure_texts(state: bytes) -> bytes:
    """Overwrite the text of each failure in an encoded flowgraph, since format 1 did not hide the secrets in those.

    Each entry of the flowgraph has one writer, so this node must not edit those of others through the CRDT. It replaces
    the bytes by as many others instead, which leaves the CRDT's history as it is. Nobody needs the texts any more,
    because a node that starts again dismisses the failures that it knows of.
    """
    flowgraph = Flowgraph()
    flowgraph.merge(state)
    for outcome in flowgraph.outcomes.values():
        for failure, text in outcome.failures.items():
            size = len(text.encode())
            entry = msgpack.packb(failure) + msgpack.packb(text)
            state = state.replace(entry, entry[: len(entry) - size] + _ERASED_FAILURE.ljust(size)[:size])
    return state


def _check_input(directory: Path, program: Program, instance: InstanceId) -> None:
    """Raise if the instance is still reading files, and those have changed.

    The source finds that out by itself when it opens. But the state has been converted by then.
    """
    source = getattr(program.actors[instance.actor], "source", None)
    if not isinstance(source, FileSource) or source.is_pipe() or not (directory / INSTANCE_STORE).exists():
        return
    with closing(open_store(directory / INSTANCE_STORE, durable=True)) as store:
        checkpoint, position = store.get(b"m"), State(store, trusted=True).as_dict("source").get("position")
    is_reading = checkpoint is not None and msgpack.unpackb(checkpoint)["frontier"] is not None
    match position:
        case (1, bytes(digest), _, *_) if digest and is_reading:  # a stream has no digest, and a follower two fields
            Inventory(source.path, find_inputs(source.path), directory / "files").require(digest)


def _check_facts(directory: object, graph: Graph, also: dict[str, str], stored: Mapping[str, str]) -> None:
    """Raise `ConfigError` unless `stored` are the facts of this graph, together with those in `also`."""
    fingerprint = Fingerprint.of(graph)
    ours = also | fingerprint.outline() | {"the number of key groups": str(fingerprint.key_groups)}
    require_same_flow(directory, ours, mask_secrets(stored, ours), CONVERT_FIRST)


def mask_secrets(stored: Mapping[str, str], ours: Mapping[str, str]) -> dict[str, str]:
    """Mask the secrets in `stored`, as compiling has done in `ours`.

    A config may have copied a secret parameter into a step's argument, whose fact is `parameter step.argument`. So a
    second pass looks there, and wherever `ours` has a mask, for the secrets that the first pass has found.
    """
    separated = {
        subject: separate(subject.removeprefix(PARAMETER) if subject.startswith(PARAMETER) else "", value)
        for subject, value in stored.items()
        if subject.startswith((PARAMETER, "actor ")) and value != ours.get(subject)
    }
    secrets = [secret for _, found in separated.values() for secret in found]
    masked = dict(stored)
    for subject, (value, _) in separated.items():
        may_repeat_a_secret = value != ours.get(subject) and ("." in subject or MASK in ours.get(subject, ""))
        masked[subject] = separate("", value, secrets)[0] if may_repeat_a_secret else value
    return masked
