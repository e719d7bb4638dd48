"""The hello protocol, by which a new node finds and joins the application's run, or creates one if there is none.

A node multicasts the question `(run, node, store)`. `run` is the asker's run, or None. `(node, store)` is the asker's
rank if it may create a run, and otherwise has no `node`. Every member of a different run answers. A node without a run
answers only if it may create one and has a lower rank than the asker. So when several such nodes start together, only
the one with the lowest rank hears silence, and it creates the run.

Silence proves nothing, so a partition can still lead to two runs. Their names differ, so neither ever takes the other's
data. Members keep asking, and both runs stop when they meet. Where the config names its nodes, a run is created only
while most of those are heard to be without one, which rules that out. Such a node gives its name in place of `store`.

A node of another wire format gets an answer to every question. It cannot read that answer, but it hears no silence
either, so it neither joins this run nor creates one beside it. Its own answers have the same effect on this node.
"""

import logging
import math
from collections.abc import Callable, Collection
from functools import partial

import msgspec

from iceflow.cluster.access import NodeServices, Outsider
from iceflow.cluster.flowgraph.document import Flowgraph
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.flowgraph.replica import ReplicaState, fetch_state
from iceflow.cluster.membership.versions import OtherFormats
from iceflow.cluster.plan.plan import Plan
from iceflow.codec.messages import WIRE_FORMAT, Count, NodeMessage
from iceflow.model.errors import ConfigError, FlowError, Malformed, StoreError
from iceflow.model.resuming.fingerprint import differences
from iceflow.net.clock import Alarm
from iceflow.net.drops import DropCounter
from iceflow.net.fetching.documents import DocumentFetcher
from iceflow.net.packets.name import VERSION, Name, split, version
from iceflow.net.security.certificate import KEY
from iceflow.stream.discovery import Answer, Questions, answer_questions
from iceflow.stream.protocol.names import AppNames, RunNames, draw_run

log = logging.getLogger("iceflow")

NO_RANK = ("", "")

_SEARCH_SECONDS = 0.25  # between the questions of a node that has no run, and may create one
_WAIT_SECONDS = 1.0  # the same if it may not; it also asks as soon as it hears a member
_WATCH_SECONDS = 3.0  # between the questions of a run's members, of which one asks for all
_SILENT_QUESTIONS = 6  # a node creates a run when this many questions in a row have gone unanswered
_RIVAL_QUESTIONS = 34  # it asks this many more once it has heard a node of lower rank, which may merely be busy
_PATIENCE_SECONDS = 3.0  # the wait for the flowgraph of a member that has answered; after that, it may have gone
_CONSENT_SECONDS = 2.5  # a node that has asked within this time counts as being without a run
_LONGEST_PATIENCE = 12.0  # the wait doubles with each attempt, since the network may merely be full


class HelloAnswer(Answer, NodeMessage, kw_only=True, tag=WIRE_FORMAT):
    """A node's run and coordinator, or None for both."""

    run: Count | None = None
    coordinator: str | None = msgspec.field(default=None, name="founder")
    store_id: str = msgspec.field(name="store")
    starts: Count
    done: bool

    @property
    def has_run(self) -> bool:
        return self.run is not None and self.coordinator is not None


def name_taken(node: str) -> StoreError:
    return StoreError(
        f"this run already has a node {node!r}, with another state directory. If this is that node, it has returned "
        f"with an empty store, and cannot go on without what it had committed: put its directory back, or give it up "
        f"with `iceflow replace` and then start this node again. If it is not, give it another --name"
    )


class Hello:
    """Asks until the node has a run. From then on it answers for that run, and watches for a second one.

    It puts the run into `identity`, and then calls `on_entered`. A node that is refused leaves no trace in the run.

    Before it creates a run, it calls `check(passed)`, which calls `passed` later if this host can run the first source,
    and otherwise halts the node. `check` is None for a node that may not create a run. A node that `upgrades` joins a
    run with other parameters and options than its own. `named_nodes` are those of the config, if this is one of them.
    """

    def __init__(
        self,
        services: NodeServices,
        identity: NodeIdentity,
        *,
        check: Callable[[Callable[[], None]], None] | None,
        on_entered: Callable[[], None],
        upgrades: bool = False,
        named_nodes: Collection[str] = (),
    ) -> None:
        self.awaits_replacement = False  # the run has backups, and still counts on an earlier store of this node
        self.run_is_done = False  # a run that is done conflicts with no other
        self._services = services
        self._endpoint = endpoint = services.endpoint
        self.other_formats = OtherFormats(endpoint.clock)
        self._identity = identity
        self._rank = (identity.node, identity.store_id) if check else NO_RANK
        self._check = check
        self._upgrades = upgrades
        self._heard_at = dict.fromkeys(named_nodes, -math.inf)  # when each was last heard to be without a run
        self._on_entered = on_entered
        self._fetcher: DocumentFetcher | None = None
        self._busy_until = -math.inf  # until then, a fetch or the check is under way
        self._unanswered = 0  # questions in a row; negative while a rival is given time
        self._asking = self._confirming = False
        self._quiet_until = -math.inf  # while a state is awaited, or another member's question stands for this one's
        self._patience = _PATIENCE_SECONDS
        self._names = names = AppNames(identity.app)
        self._questions = Questions(
            endpoint, services.trust, names.hello, HelloAnswer, self._on_answer, self.other_formats.note
        )
        self._alarm = Alarm(endpoint.clock, self._ask)
        self._doubting = Alarm(endpoint.clock, lambda: self._questions.ask(identity.run, *self._rank))
        answer_questions(
            endpoint, services.trust, names.hello, (Count | None, str, str), self._on_question, self._on_other_format
        )
        endpoint.on_up(self._forget_silence)

    def start(self, *, asking: bool) -> None:
        """Start to answer. With `asking`, also start to ask, as soon as other nodes' questions can reach this one."""
        self._services.registrar.multicast(self._names.sync)
        self._services.registrar.register(self._names.sync, self._start_asking if asking else None)

    def close(self) -> None:
        self._asking = False
        self._alarm.cancel()
        self._doubting.cancel()
        self._questions.cancel()
        if self._fetcher is not None:
            self._fetcher.cancel()

    @property
    def _may_create_now(self) -> bool:
        is_silent = self._unanswered >= _SILENT_QUESTIONS
        return self._identity.run is None and self._rank != NO_RANK and is_silent and not self.awaited_nodes

    @property
    def awaited_nodes(self) -> list[str]:
        """The named nodes that have not been heard, for as long as those that have are too few to create a run."""
        lately = self._endpoint.clock.now() - _CONSENT_SECONDS
        unheard = [node for node, at in self._heard_at.items() if at < lately and node != self._identity.node]
        return unheard if 2 * len(unheard) >= len(self._heard_at) else []

    @property
    def _subject(self) -> tuple[str, str]:
        if self.awaits_replacement:
            return NO_RANK
        return ("", self._identity.node) if self._rank == NO_RANK else self._rank

    def _start_asking(self) -> None:
        self._asking = True
        self._alarm.within(0)

    def _forget_silence(self) -> None:
        self._unanswered = min(self._unanswered, 0)

    def _ask(self) -> None:
        if self._may_create_now and not self._confirming:
            self._confirming = True  # the forwarder may be what is silent, so it must first answer a command
            self._services.registrar.register(self._names.sync, self._on_confirmed)
        if self._endpoint.clock.now() >= self._quiet_until:
            self._unanswered += 1
            self._questions.ask(self._identity.run, *self._subject)
        searching = _WAIT_SECONDS if self._rank == NO_RANK else _SEARCH_SECONDS
        self._alarm.within(searching if self._identity.run is None else _WATCH_SECONDS)

    def _on_confirmed(self) -> None:
        self._confirming = False
        if self._may_create_now and self._check is not None and self._begin_attempt(math.inf):
            self._check(self._on_checked)

    def _on_checked(self) -> None:
        self._busy_until = -math.inf
        if self._may_create_now:  # another node may have answered during the check
            log.info("founding a run, as no other answered")
            me = self._identity
            me.enter_run(draw_run(self._endpoint.clock.wall(), self._endpoint.random), me.node, me.origin)
            self._on_entered()

    def _begin_attempt(self, seconds: float) -> bool:
        """Return False if an attempt to join or create a run is under way. Otherwise give a new one `seconds`."""
        now = self._endpoint.clock.now()
        if now < self._busy_until:
            return False
        if self._fetcher is not None:
            self._fetcher.cancel()
        self._busy_until = now + seconds
        return True

    def _on_answer(self, answer: HelloAnswer | None) -> None:
        me = self._identity
        self._forget_silence()  # even a forged answer may have taken the place of a true one
        if answer is None or not answer.has_run:
            return
        if me.run is None:
            self._try_to_join(answer)
        elif answer.run != me.run and not answer.done and not self.run_is_done:
            message = (
                f"two runs of this application have met: node {me.node!r} is in the one that {me.coordinator!r} "
                f"coordinates, and node {answer.node!r} in another, under {answer.coordinator!r}. Their results "
                f"cannot be joined. Keep one, and give the other's nodes new state directories"
            )
            self._services.halt(FlowError(message), shared=True)

    def _try_to_join(self, answer: HelloAnswer) -> None:
        if answer.run is not None and self._begin_attempt(self._patience):
            self._quiet_until, self._patience = self._busy_until, min(2 * self._patience, _LONGEST_PATIENCE)
            access = Outsider(self._endpoint, self._services.trust, RunNames(self._identity.app, answer.run))
            on_state = partial(self._on_state, answer)
            self._fetcher = fetch_state(access, answer.node, answer.store_id, answer.starts, on_state)

    def _on_state(self, answer: HelloAnswer, state: ReplicaState) -> None:
        assert answer.run is not None and answer.coordinator is not None
        identity, flowgraph = self._identity, Flowgraph()
        flowgraph.merge(state.flowgraph)
        plan = Plan({}) if state.plan is None else Plan.decode(state.plan)
        all_members = flowgraph.members.values()
        members = (member.node for member in all_members if member.store_id not in plan.replaced)
        is_taken = identity.node in (answer.coordinator, *members)
        if refusal := self._why_not_join(answer.node, state):
            self._services.halt(ConfigError(refusal))
        elif is_taken and any(member.replicas for member in all_members):
            self.awaits_replacement, self._patience = True, _PATIENCE_SECONDS
            self._busy_until = self._quiet_until = self._endpoint.clock.now() + _SEARCH_SECONDS
        elif is_taken:
            self._services.halt(name_taken(identity.node))
        else:
            log.info("joining the run that node %r coordinates", answer.coordinator)
            identity.enter_run(answer.run, plan.coordinator or answer.coordinator, state.origin)
            identity.flowgraph, identity.heard, identity.plan = state.flowgraph, state.changes, state.plan
            identity.is_spare, self.awaits_replacement = any(m.node == identity.node for m in all_members), False
            identity.settings = state.settings
            identity.first_outline, identity.restored_from = state.outline, state.restored_from
            identity.edition = state.edition
            self._on_entered()

    def _why_not_join(self, node: str, state: ReplicaState) -> str | None:
        me, there = self._identity, f"at node {node!r}"
        if me.restored_from not in (None, state.restored_from):
            return (
                f"a run that did not begin from this snapshot is under way, {there}. To go back to the snapshot, first "
                f"end all its nodes; to join that run, leave out --restore"
            )
        of_shape = differences(me.fingerprint.shape(), state.shape, there)
        if found := of_shape if self._upgrades else differences(me.fingerprint.facts(), state.facts, there):
            remedy = "start this node with the run's flow" if of_shape else "if that is meant, add --upgrade"
            return f"the run under way has another graph or other parameters: {found}; {remedy}"
        return None

    def _on_question(self, run: int | None, node: str, store: str) -> HelloAnswer | None:
        me = self._identity
        if me.run is None:
            if run is not None:
                self._forget_silence()  # there is a run, and its answer may be on the way
                if self._asking and self._rank == NO_RANK:
                    self._alarm.within(0)
                return None
            if (node or store) in self._heard_at:
                self._heard_at[node or store] = self._endpoint.clock.now()
            if node and (node, store) < self._rank:
                self._unanswered = -_RIVAL_QUESTIONS
            if not NO_RANK < self._rank < (node, store):
                return None
        elif run == me.run:
            self._quiet_until = self._endpoint.clock.now() + _WATCH_SECONDS
            return None
        elif run is not None and self._asking and not self._questions.open:
            self._doubting.within(0.1)  # a question is not signed, so only an answer proves that there is a second run
        return self._answer()

    def _on_other_format(self, wire_format: int) -> HelloAnswer:
        self.other_formats.note(wire_format)
        return self._answer()

    def _answer(self) -> HelloAnswer:
        me = self._identity
        return HelloAnswer(
            me.node,
            self._services.trust.certificate,
            run=me.run,
            coordinator=me.coordinator,
            store_id=me.store_id,
            starts=me.starts,
            done=self.run_is_done,
        )


def count_unsolicited(drops: DropCounter, names: RunNames, name: Name) -> None:
    """Count a Data packet that no Interest was waiting for.

    Usually it merely came late. A packet of another run does no harm either, since no Interest of this run matches it.
    But forwarders never send one unasked, so it is reported.
    """
    try:
        parts = split(name[len(names.app) :]) if name.startswith(names.app) else []
    except Malformed:
        parts = []
    run = next((part for part in parts if part[0] == VERSION), None)
    is_certificate = parts[2:3] == [KEY]  # the version in its name is not a run's id
    if run not in (None, version(names.run), version(names.run + names.edition)) and not is_certificate:
        drops.count("another run", name, "it was replayed, or sent to the wrong node")
    else:
        drops.count("unsolicited", name, routine=True)
