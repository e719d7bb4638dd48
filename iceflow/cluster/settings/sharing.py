"""A node's part in changing settings: it takes assignments from admins and other nodes, and passes them on."""

from collections.abc import Callable, Iterable

from iceflow.cluster.access import ONLY_ADMINS
from iceflow.cluster.inquiries import Inquiry, InquiryServer
from iceflow.cluster.plan.tracker import PlanTracker
from iceflow.cluster.settings.assignments import Assignment, decode_entry, encode_entry
from iceflow.cluster.settings.messages import (
    ASSIGN,
    CATCH_UP,
    PROPOSE,
    CatchUp,
    Confirmation,
    HeldAssignments,
    Judgement,
    NewValues,
    Proposal,
)
from iceflow.cluster.settings.values import NodeSettings
from iceflow.model.errors import ConfigError, Malformed
from iceflow.net.security.signing import Signer

# The wait for any member that is up to date. Half of it may pass while a node, at either end, awaits revocations.
_CATCH_UP_SECONDS = 4.0


class SettingsSharing:
    """Stores each assignment before its values are used, confirmed or passed on.

    A node may have missed assignments while it was down, so it first asks the other members. It must start no instance
    until it `is_current`, and `on_current` is called then.
    """

    def __init__(
        self, settings: NodeSettings, plans: PlanTracker, inquiries: InquiryServer, on_current: Callable[[], None]
    ) -> None:
        self._settings = settings
        self._plans = plans
        self._replica = replica = plans.replica
        self._on_current = on_current
        self._entries: dict[str, bytes] = {}  # the flowgraph's, as they were when they were last read
        self._published: dict[str, list[bytes]] = {}  # the assignments in each of those
        self._catching_up: Inquiry[CatchUp, HeldAssignments] | None = None
        self._closed = False
        settings.apply()  # a node that has just joined has been given the run's values
        inquiries.handle(PROPOSE, self._on_proposal)
        inquiries.handle(ASSIGN, self._on_new_values)
        inquiries.handle(CATCH_UP, self._on_catch_up)
        self._others = sorted(self._members().keys() - {replica.identity.node})
        self.is_current = not (settings.defaults and self._others)
        replica.network.endpoint.on_up(self._catch_up)
        if replica.network.endpoint.connected:
            self._catch_up()

    def review(self) -> None:
        """Take up what is new in the flowgraph."""
        entries = self._replica.flowgraph.settings
        if entries == self._entries or self._closed:
            return
        changed = {store: entry for store, entry in entries.items() if entry != self._entries.get(store)}
        self._entries = dict(entries)
        for store, entry in changed.items():
            try:
                self._published[store] = decode_entry(entry)
            except Malformed as error:
                self._published[store] = []
                self._replica.count_malformed(f"the settings of a node: {error}")
        self._take(assignment for store in changed for assignment in self._published[store])

    def close(self) -> None:
        self._closed = True
        if self._catching_up is not None:
            self._catching_up.cancel()

    def _members(self) -> dict[str, bytes]:
        return {m.node: m.certificate for m in self._plans.members if not self._plans.current.has_drained(m)}

    def _take(self, assignments: Iterable[bytes]) -> bool:
        """Store and use the values that are later than this node's, if an admin signed them. False: it has halted."""
        replica, has_news = self._replica, False
        for encoded in assignments:
            try:
                assignment = Assignment.decode(encoded)
                if later := self._settings.later_than_stored(assignment.values):
                    assignment.verify(replica.network)
                    replica.identity.settings |= later
                    has_news = True
            except Malformed as error:
                replica.count_malformed(str(error))
        self._publish()
        if has_news and not replica.commit():
            return False
        self._settings.apply()
        return True

    def _publish(self) -> None:
        """Write into the flowgraph what no node of a lower store id has written, so that one copy of each remains."""
        own = self._replica.identity.store_id
        elsewhere = {assignment for store, found in self._published.items() if store < own for assignment in found}
        needed = self._settings.assignments - elsewhere
        if needed or own in self._replica.flowgraph.settings:
            self._replica.write(f"settings/{own}", encode_entry(needed))

    def _catch_up(self) -> None:
        if not self.is_current and not self._closed and self._catching_up is None:
            network, node, others = self._replica.network, self._replica.identity.node, dict.fromkeys(self._others, b"")
            self._catching_up = Inquiry(
                *(network, node, CATCH_UP, CatchUp(), others, self._on_caught_up),
                patience=_CATCH_UP_SECONDS,
                is_enough=lambda answer: answer.is_current,
            )

    def _on_caught_up(self, answers: dict[str, HeldAssignments]) -> None:
        if self._take(assignment for answer in answers.values() for assignment in answer.assignments):
            self.is_current = True
            self._on_current()

    def _on_catch_up(self, question: CatchUp, signer: Signer, reply: Callable[[HeldAssignments], None]) -> None:
        reply(HeldAssignments(sorted(self._settings.assignments), self.is_current))

    def _on_proposal(self, proposal: Proposal, signer: Signer, reply: Callable[[Judgement], None]) -> None:
        try:
            if not signer.admin:
                raise ConfigError(ONLY_ADMINS)
            reply(Judgement(None, self._settings.type_names(proposal.texts), self._settings.version, self._members()))
        except ConfigError as error:
            reply(Judgement(str(error), {}, 0, {}))

    def _on_new_values(self, given: NewValues, signer: Signer, reply: Callable[[Confirmation], None]) -> None:
        if not signer.admin:
            reply(Confirmation({}, refused=ONLY_ADMINS))
            return
        values = Assignment.decode(given.assignment).values
        if not self._take([given.assignment]):
            return
        settings, stored = self._settings, self._replica.identity.settings
        if settings.later_than_stored(values):
            reply(Confirmation({}, refused="the node does not trust the key that signed the values"))
        else:
            later = [stored[name].version for name, value in values.items() if stored[name] > value]
            shown = {name: settings.shown(name) for name in values if settings.uses(name)}
            reply(Confirmation(shown, outranked_by=max(later, default=None)))
