"""Removing the passwords and tokens that release 0.1.0 stored with a node's facts and in the text of its failures."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.model.graph import differences
from iceflow.model.secrets.patterns import MASK
from iceflow.node.files import NODE_STORE
from iceflow.store import open_store
from iceflow.store.sqlite import erase_old_values


def has_secrets(facts: Mapping[str, str]) -> bool:
    return any(MASK in value for value in facts.values())


def scrub_node(state: Path, facts: dict[str, str], *, durable: bool) -> None:
    """Replace the facts in a node's closed store by `facts`, and leave no earlier value in its files.

    The state of another flow is left as it is. Nothing records that this was done, so it is safe to interrupt.
    """
    path = state / NODE_STORE
    if not has_secrets(facts) or not path.exists():
        return
    with contextlib.closing(open_store(path, durable=durable)) as store:
        identity = NodeIdentity.load(store)
        if identity is None or differences(facts, identity.facts, "in the stored state"):
            return
        if identity.facts != facts:
            identity.facts = facts
            identity.commit(store)
    erase_old_values(path)
