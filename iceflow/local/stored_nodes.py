"""Reading and changing what the nodes of a state directory have stored about themselves, from outside those nodes."""

import shutil
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.upgrading.starting import stored_plan
from iceflow.model.errors import ConfigError, StoreError
from iceflow.store import StateDirectory, disk, open_store
from iceflow.store.directory import FORMAT_VERSION, is_in_use, read_format
from iceflow.store.layout import NODE_STORE, RUN_FILE, RunSummary, node_directory

_COPY_ATTEMPTS = 5  # a node that is running may change its files while they are copied


def load_identities(run: Path, nodes: list[str], *, durable: bool) -> list[NodeIdentity]:
    """Return the identities of a run's nodes, the best informed first. A node with a bad store reports that itself."""
    identities: list[NodeIdentity] = []
    for path in (node_directory(run, node) / NODE_STORE for node in nodes):
        with suppress(StoreError):
            if path.exists():
                with closing(open_store(path, durable=durable)) as store:
                    identities += filter(None, [NodeIdentity.load(store)])
    return _best_informed_first(identities)


def save_identity(run: Path, identity: NodeIdentity, *, durable: bool) -> None:
    with (
        StateDirectory(node_directory(run, identity.node), durable=durable) as directory,
        closing(open_store(directory.path / NODE_STORE, durable=durable)) as store,
    ):
        identity.commit(store)


def peek_identity(state: Path) -> NodeIdentity:
    """Return a daemon's identity, or a run's best informed one. It changes nothing, and works while they run."""
    if not state.is_dir() or (found := read_format(state)) is None:
        raise ConfigError(f"there is no state in {state}; --state takes that of an `iceflow run` or of a daemon")
    if found != FORMAT_VERSION:
        raise ConfigError(
            f"{state} has the format of an earlier release; resume it once as it is, which converts it, and then check "
            f"or upgrade it"
        )
    run = RunSummary.load(state)
    if run is not None and run.report is not None:
        raise ConfigError(f"the run in {state} has finished, so there is nothing to upgrade; use a new directory")
    directories = [state] if run is None else [node_directory(state, node) for node in run.nodes]
    if not (identities := list(filter(None, map(_identity_in_copy, directories)))):
        raise ConfigError(f"no run has begun in {state}")
    return _best_informed_first(identities)[0]


def has_stopped(state: Path) -> bool:
    """Whether this is the directory of an `iceflow run` that a stop has ended, and that has not gone on since."""
    with suppress(ConfigError):
        return (state / RUN_FILE).exists() and not is_in_use(state) and stored_plan(peek_identity(state)).is_stopped
    return False


def _identity_in_copy(directory: Path, attempts: int = _COPY_ATTEMPTS) -> NodeIdentity | None:
    """Opening a store changes its files, so this opens a copy."""
    try:
        with tempfile.TemporaryDirectory(prefix="iceflow-") as scratch:
            for path in sorted(directory.glob(f"{NODE_STORE}*"), key=lambda path: not path.name.endswith("-commits")):
                shutil.copyfile(path, Path(scratch, path.name))
            with closing(open_store(Path(scratch, NODE_STORE), durable=False)) as store:
                return NodeIdentity.load(store)
    except (OSError, StoreError) as error:
        if attempts > 1:
            return _identity_in_copy(directory, attempts - 1)
        if isinstance(error, OSError):
            raise disk.unusable(directory, error) from None
        raise StoreError(str(error).replace(scratch, str(directory))) from None


def _best_informed_first(identities: list[NodeIdentity]) -> list[NodeIdentity]:
    return sorted(identities, key=lambda one: (-stored_plan(one).version, one.coordinator != one.node))
