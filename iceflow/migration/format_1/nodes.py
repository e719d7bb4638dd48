"""Converting a node's directory from format 1: the node's identity, the secrets in its store, and file modes."""

from contextlib import closing
from pathlib import Path
from typing import Any

import msgpack
import msgspec

from iceflow.cluster.flowgraph.document import Flowgraph
from iceflow.cluster.flowgraph.identity import IDENTITY_KEY, NodeIdentity, facts_of_node
from iceflow.io.files.paths import find_inputs
from iceflow.io.files.reading.inventory import Inventory
from iceflow.io.files.reading.source import FileSource
from iceflow.migration.format_1.facts import check_facts
from iceflow.model.errors import ConfigError, InputError
from iceflow.model.fingerprint import Fingerprint
from iceflow.model.graph import InstanceId
from iceflow.model.secrets.patterns import MASK
from iceflow.net.packets.name import Name
from iceflow.runtime.actors.failure import explain
from iceflow.runtime.actors.program import Program
from iceflow.state.actor_state import State
from iceflow.store import StateDirectory, open_store
from iceflow.store.layout import INSTANCE_STORE, NODE_STORE, instance_directory
from iceflow.store.sqlite import erase_old_values

# Format 1 left these open to other users. Anything else in the directory may be the user's own.
_STATE = ("instances", NODE_STORE, f"{NODE_STORE}-wal", f"{NODE_STORE}-shm", f"{NODE_STORE}-commits")
_ERASED_FAILURE = b"the text of this failure was erased, since it may have held a password"


def check_node(path: Path, app: Name, node: str, program: Program) -> None:
    """Raise unless this node may resume the state in `path`. No row of any store is changed."""
    if (old := _old_identity(path)) is not None:
        stored = facts_of_node(old["app"], old["node"]) | old["facts"]
        check_facts("the state directory", program.graph, facts_of_node(app, node), stored)
        for instance in map(InstanceId._make, old["started"]):
            try:
                _check_input(instance_directory(path, instance), program, instance)
            except (InputError, ConfigError) as error:
                raise explain(InputError(str(error)), instance, node)[0] from None


def convert_node(directory: StateDirectory, program: Program) -> None:
    store_path = directory.path / NODE_STORE
    with directory.converting(private=_STATE):
        if (old := _old_identity(directory.path)) is not None:
            with closing(open_store(store_path, durable=True)) as store:
                _identity(old, Fingerprint.of(program.graph)).commit(store)
        if store_path.exists():
            erase_old_values(store_path)  # the replaced rows hold secrets


def _old_identity(path: Path) -> dict[str, Any] | None:
    """Return the fields of the node's identity, or None if it has none or that has been converted."""
    if not (path / NODE_STORE).exists():
        return None
    with closing(open_store(path / NODE_STORE, durable=True)) as store:
        row = store.get(IDENTITY_KEY)
    fields: dict[str, Any] = msgpack.unpackb(row, use_list=False, strict_map_key=False) if row else {}
    return fields if "facts" in fields else None


def _identity(old: dict[str, Any], fingerprint: Fingerprint) -> NodeIdentity:
    identity = msgspec.convert(old | {"fingerprint": fingerprint, "received": dict(old["received"])}, NodeIdentity)
    if old["run"] is not None:
        identity.enter_run(old["run"], old["founder"])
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
