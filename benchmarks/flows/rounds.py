"""A loop that does nothing but go round: every instance is notified of every round."""

import operator
import time

import iceflow as ice


class Rounds(ice.Actor):
    """With `exchange`, each instance also sends one record to all the others in each round."""

    outputs = ("again", "seconds")

    def __init__(self, rounds: int, exchange: bool) -> None:
        self.rounds, self.exchange = rounds, exchange
        self.started = 0.0

    def on_start(self) -> None:
        self.notify_at(self.context.first_tag())

    def on_recv(self, port: str, records: list[int], tag: ice.Tag) -> None:
        pass

    def on_notify(self, tag: ice.Tag) -> None:
        self.started = self.started or time.perf_counter()
        if tag.loops[-1] == self.rounds:
            self.send_by("seconds", [("slowest", time.perf_counter() - self.started)], tag)
            return
        if self.exchange:
            self.send_by("again", [1], tag)
        self.notify_at(tag.in_round(tag.loops[-1] + 1))


def build(rounds: int, instances: int, exchange: bool, output: str) -> ice.Flow:
    flow = ice.Flow("rounds")
    flow.actor(Rounds(rounds, exchange), name="rounds", instances=instances)
    flow.connect("rounds.again", "rounds", link="broadcast", feedback=True)
    slowest = flow.output("rounds.seconds").keyed_reduce(max, instances=1)
    slowest.map(operator.itemgetter(1)).sink(ice.io.Lines(output))
    return flow
