"""Choosing the next plan by a majority of the present plan's voters, so that no two nodes ever obey different ones.

The plan is a register that changes only by compare-and-set on its version, as in CASPaxos. Each change is one instance
of Paxos, and the voters of a version choose the next, which is how the voters themselves are changed.

The messages are entries of the flowgraph. Each voter has one, its *ballot*, which is committed before others see it:

1. A proposer promises itself a higher round than any that it has seen. The other voters promise that round too.
2. With a majority of promises it accepts a plan in its round: the one that was accepted in the highest round so far, or
   else its own. The other voters accept it too.
3. When a majority has, the proposer publishes the plan as decided. If it is silent, any voter that saw this does so.

Round 0 is the coordinator's, and needs no promises. A voter promises another's round only if it cannot hear the
coordinator either, so a node that is cut off disturbs nobody.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

from msgspec.structs import replace

from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.plan.seals import SealReader, seal
from iceflow.cluster.plan.tracker import PlanTracker
from iceflow.codec.messages import Count, Message, decode, encode
from iceflow.net.clock import Alarm

_PATIENCE_SECONDS, _LONGEST_PATIENCE = 0.5, 8.0  # for another's round to win; it doubles each time that it is outbid


class Round(NamedTuple):
    number: Count = 0
    store_id: str = ""  # the proposer's


class Ballot(Message):
    """What a voter has promised and accepted for one version of the plan. The names of the fields are stored."""

    version: Count
    promised: Round = Round()
    accepted: Round | None = None
    plan: bytes = b""  # that it has accepted

    def encode(self) -> bytes:
        return encode(self)

    @classmethod
    def decode(cls, content: bytes) -> Self:
        ballot = decode(content, cls)
        if ballot.accepted is not None:
            Plan.decode(ballot.plan)
        return ballot


class _Wish(NamedTuple):
    plan: Plan
    done: Callable[[bool], None]


class Hearing(Protocol):
    """Whom a node hears."""

    unresponsive: set[str]  # stores

    def misses_coordinator(self) -> bool:
        """Whether it would follow another proposer."""


class Voting:
    """This node as a voter and as a proposer."""

    def __init__(self, plans: PlanTracker, hearing: Hearing) -> None:
        self._plans, self._replica, self._me = plans, plans.replica, plans.replica.identity
        self._hearing = hearing
        self._clock = plans.replica.network.clock
        self._seals = SealReader(plans.replica.network, Ballot)
        self._stored = Ballot(0) if self._me.ballot is None else Ballot.decode(self._me.ballot)
        self._wish: _Wish | None = None
        self._patience = _PATIENCE_SECONDS
        self._yielding: tuple[Round, float] | None = None  # another's round, and until when it is left alone
        self._impatience = Alarm(self._clock, self.review)

    @property
    def is_proposing(self) -> bool:
        return self._wish is not None

    def propose(self, plan: Plan, done: Callable[[bool], None] = lambda has_won: None) -> None:
        """Propose the successor of the current plan. `done` is told, perhaps at once, whether it was chosen."""
        assert self._wish is None
        plan, current = replace(plan, version=self._plans.current.version + 1), self._plans.current
        if current.voters.keys() <= {self._me.store_id}:
            self._plans.decide(plan)
            done(True)
        else:
            self._wish, self._patience, self._yielding = _Wish(plan, done), _PATIENCE_SECONDS, None
            self.review()

    def withdraw(self) -> None:
        """Begin no more rounds. A plan that some voter has accepted may still be chosen."""
        wish, self._wish, self._replica.is_campaigning = self._wish, None, False
        self._impatience.cancel()
        if wish is not None:
            wish.done(wish.plan == self._plans.current)

    def undecided_plan(self) -> Plan | None:
        """Return the plan that may have been chosen next, going by the ballots that this node has seen."""
        latest = _latest_accepted(list(self._ballots().values()))
        return None if latest is None else Plan.decode(latest)

    def sign_again(self) -> None:
        if self._me.ballot is not None:
            self._cast(self._stored)

    def review(self) -> None:
        """Act on the other voters' ballots."""
        plan, me = self._plans.current, self._me.store_id
        if self._wish is not None and (self._wish.plan.version <= plan.version or not self._plans.is_voter):
            self.withdraw()
        if not self._plans.is_voter or len(plan.voters) == 1:
            return
        ballots = self._ballots()
        before = ballots.setdefault(me, Ballot(plan.version + 1))
        ballots[me] = self._as_voter(ballots)
        if self._wish is not None:
            self._replica.is_campaigning = True
            ballots[me] = self._as_proposer(ballots, self._wish.plan)
        if (own := ballots[me]) != before:
            self._cast(own)
        accepting = [store for store, ballot in ballots.items() if ballot.accepted == own.accepted]
        is_its_turn = own.accepted is not None and own.accepted.store_id in (me, *self._hearing.unresponsive)
        if is_its_turn and plan.is_majority(accepting):
            self._plans.decide(Plan.decode(own.plan))
            self.withdraw()

    def close(self) -> None:
        self._wish = None
        self._impatience.cancel()

    def _ballots(self) -> dict[str, Ballot]:
        """Return the voters' ballots for the next plan, by store."""
        plan, entries, found = self._plans.current, self._replica.flowgraph.ballots, {self._me.store_id: self._stored}
        for store, node in plan.voters.items():
            entry = store in entries and store not in found and self._seals.read(f"ballot/{store}", entries[store])
            if entry and entry.node == node:
                found[store] = entry.value
        return {store: ballot for store, ballot in found.items() if ballot.version == plan.version + 1}

    def _as_voter(self, ballots: dict[str, Ballot]) -> Ballot:
        plan, own = self._plans.current, ballots[self._me.store_id]
        for ballot in ballots.values():
            if ballot.accepted is not None and ballot.accepted >= own.promised:
                own = replace(ballot, promised=ballot.accepted)
        for store, ballot in ballots.items():
            is_higher = ballot.promised.store_id == store and ballot.promised > own.promised
            if is_higher and (plan.voters.get(store) == plan.coordinator or self._hearing.misses_coordinator()):
                own = replace(own, promised=ballot.promised)
        return own

    def _as_proposer(self, ballots: dict[str, Ballot], wish: Plan) -> Ballot:
        me, plan = self._me.store_id, self._plans.current
        own, highest = ballots[me], max(ballot.promised for ballot in ballots.values())
        if own.promised == Round() and self._plans.is_coordinator:
            own = Ballot(own.version, Round(0, me), Round(0, me), wish.encode())
            highest = max(highest, own.promised)
        promising = {store: ballot for store, ballot in ballots.items() if ballot.promised == own.promised}
        if own.promised.store_id == me and own.accepted != own.promised and plan.is_majority(promising):
            return replace(own, accepted=own.promised, plan=_latest_accepted([*promising.values()]) or wish.encode())
        if highest.store_id != me and self._has_waited_for(highest):
            return replace(own, promised=Round(highest.number + 1, me))
        return own

    def _has_waited_for(self, other: Round) -> bool:
        """Give another proposer time to win. Round 0 gets none, since only a silent coordinator has rivals."""
        now = self._clock.now()
        if other.number == 0:
            return True
        if self._yielding is None or self._yielding[0] != other:
            self._yielding = (other, now + self._patience * self._replica.network.endpoint.random.uniform(1, 2))
            self._patience = min(2 * self._patience, _LONGEST_PATIENCE)
        if now < self._yielding[1]:
            self._impatience.within(self._yielding[1] - now + 0.001)
        return now >= self._yielding[1]

    def _cast(self, ballot: Ballot) -> None:
        self._stored, self._me.ballot, key = ballot, ballot.encode(), f"ballot/{self._me.store_id}"
        self._replica.write(key, seal(self._replica.network, self._me.node, key, ballot))


def _latest_accepted(ballots: list[Ballot]) -> bytes | None:
    accepted = [(ballot.accepted, ballot.plan) for ballot in ballots if ballot.accepted is not None]
    return max(accepted)[1] if accepted else None
