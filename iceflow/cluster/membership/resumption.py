"""A node's part in a stop, and in going on after one.

A node that sees the run stop ends. One that is started after that *votes*: it says which graph it has, and hosts
nothing. The coordinator lets the run go on when all nodes that hold state have voted alike. So a host that reboots into
the old code in the middle of an upgrade sends no record that the new graph could not take.
"""

from iceflow.cluster.access import Halt
from iceflow.cluster.flowgraph.document import Flowgraph, Vote
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.upgrading.editions import enter_edition
from iceflow.cluster.upgrading.starting import NEEDS_STOP, stored_plan
from iceflow.model.errors import ConfigError
from iceflow.model.resuming.fingerprint import digest_of_facts
from iceflow.net.clock import Alarm, Clock

_CATCHING_UP_SECONDS = 10.0  # after its start, a node without a part in the run may still hear outdated plans


class Resumption:
    """Decides, for one process of a node, whether it hosts, waits or ends."""

    def __init__(self, identity: NodeIdentity, halt: Halt, clock: Clock) -> None:
        self.vote: Vote | None = None
        self.has_hosted = False
        self._identity = identity
        self._clock, self._caught_up_at = clock, clock.now() + _CATCHING_UP_SECONDS
        self._refusal = ""
        self._refusing = Alarm(clock, lambda: halt(ConfigError(self._refusal)))
        self._plan = plan = stored_plan(identity)
        # The coordinator may have counted on an earlier process's word that its instances are at rest. They must stay
        # so until it shows, with a later plan, that it no longer does.
        self._inherited_version = plan.version if plan.stop else None
        if plan.is_stopped:
            self._cast_vote()

    @property
    def awaits_next_plan(self) -> bool:
        return self._plan.version == self._inherited_version and self._identity.proposal is None

    @property
    def may_back_up(self) -> bool:
        return not (self._identity.proposal or self._plan.is_stopped)

    @property
    def may_host(self) -> bool:
        return self.may_back_up and not self.awaits_next_plan

    @property
    def ends(self) -> bool:
        """Whether the run has stopped, and this process is to end with it."""
        return self._plan.is_stopped and self.vote is None

    def admit(self, plan: Plan) -> bool:
        """Take up a plan that is about to be committed, with its edition. Return False if the flow does not fit it.

        The node is then halted, unless it hears a later plan that fits while it is catching up.
        """
        me = self._identity
        if plan.edition is not None and plan.edition.number > me.edition:
            if not enter_edition(me, plan.edition):
                return self._refuse(
                    "the run has been upgraded to another graph; start this node with that flow, and --upgrade"
                )
        elif me.proposal is not None and plan.stop is None:
            return self._refuse(f"the run goes on with its old graph, and {NEEDS_STOP}")
        self._plan = plan
        self._refusing.cancel()
        if self.vote is not None and not (plan.stop and plan.stop.version == self.vote.stop):
            self.vote = None
        return True

    def review(self, flowgraph: Flowgraph) -> None:
        """A node that hears of a stop only late, when others are already coming back, stays and votes too."""
        plan, me = self._plan, self._identity
        self.has_hosted |= self.may_host and plan.grants_to(me.store_id)
        if plan.stop is not None and self.ends and not self.has_hosted:
            votes = (member.vote for member in flowgraph.members.values())
            if me.proposal is not None or any(vote and vote.stop == plan.stop.version for vote in votes):
                self._cast_vote()

    def close(self) -> None:
        self._refusing.cancel()

    def _cast_vote(self) -> None:
        assert self._plan.stop is not None
        proposal = self._identity.proposal
        facts = proposal.fingerprint.shape() | {"--drop": repr(proposal.drop)} if proposal else {}
        self.vote = Vote(self._plan.stop.version, digest_of_facts(facts))

    def _refuse(self, message: str) -> bool:
        """A node that holds state cannot be far behind, since no stop happens without it."""
        self._refusal = message
        has_state = self._plan.grants_to(self._identity.store_id)
        self._refusing.within(0 if has_state else self._caught_up_at - self._clock.now())
        return False
