"""What a node remembers of itself and its run."""

from dataclasses import dataclass, field
from random import Random
from typing import Self

from iceflow.codec.messages import dump, load
from iceflow.model.errors import ConfigError
from iceflow.model.graph import InstanceId, differences
from iceflow.net.packets.name import Name, to_uri
from iceflow.store import Store
from iceflow.store.batch import WriteBatch

_KEY = b"node"


@dataclass
class NodeIdentity:
    app: Name
    node: str
    store: str
    facts: dict[str, str]
    run: int | None = None
    founder: str | None = None
    term: int = 1  # of that founder
    starts: int = 0
    published: int = 0  # how many states of the flowgraph this node has published
    flowgraph: bytes | None = None
    plan: bytes | None = None  # the latest that was verified
    received: dict[InstanceId, int] = field(default_factory=dict)  # the generation in which each moved here
    started: list[InstanceId] = field(default_factory=list)  # hosted instances whose stores hold a commit
    move_keys: dict[str, tuple[int, bytes]] = field(default_factory=dict)  # by instance: its last move from here

    @classmethod
    def new(cls, app: Name, node: str, facts: dict[str, str], random: Random) -> Self:
        return cls(app, node, random.randbytes(8).hex(), facts)

    @classmethod
    def load(cls, store: Store) -> Self | None:
        row = store.get(_KEY)
        if row is None:
            return None
        fields = load(row)
        fields["received"] = {InstanceId(*instance): generation for instance, generation in fields["received"]}
        fields["started"] = [InstanceId(*instance) for instance in fields["started"]]
        return cls(**fields)

    def commit(self, store: Store) -> None:
        batch = WriteBatch()
        batch.put(_KEY, dump(vars(self) | {"received": list(self.received.items())}))
        store.commit(batch)

    def check(self, app: Name, node: str, facts: dict[str, str]) -> None:
        """Refuse to continue this state as anything other than what it was, and adopt the facts that it lacks."""
        ours = {"the application": to_uri(app), "the node's name": node} | facts
        stored = {"the application": to_uri(self.app), "the node's name": self.node} | self.facts
        if found := differences(ours, stored, "in the stored state"):
            raise ConfigError(
                f"the state directory belongs to another flow: {found}. Run it as it was, or use a new directory"
            )
        self.facts = facts
