"""Hamming numbers, as the equation  h = 1 fby merge(2h, 3h, 5h).  configs/hamming.yaml wires the cycle.

The loop counter is a number's place in its stream: the t-th Hamming number, from 0, has the counter t.
"""

import iceflow as ice


class FollowedBy(ice.Actor):
    """Tag 0 from `first`, then tag t + 1 for tag t of `rest`, which is the feedback edge. It stops after `count`."""

    inputs = ("first", "rest")

    def __init__(self, count: int) -> None:
        if count < 0:
            raise ice.ConfigError(f"count is how many numbers to give, so it cannot be {count}")
        self.count = count

    def on_recv(self, port: str, records: list[int], tag: ice.Tag) -> None:
        if tag.loops[-1] < self.count:
            self.send_by("out", records, tag)


class Times(ice.Actor):
    def __init__(self, factor: int) -> None:
        self.factor = factor

    def on_recv(self, port: str, records: list[int], tag: ice.Tag) -> None:
        self.send_by("out", [self.factor * number for number in records], tag)


class OrderedMerge(ice.Actor):
    """Merges rising streams without duplicates. Tags put each input in order, however its numbers arrive."""

    inputs = ("a", "b", "c")

    def on_recv(self, port: str, records: list[int], tag: ice.Tag) -> None:
        waiting = {name: self.state.as_dict(name) for name in self.inputs}  # numbers by their place
        (waiting[port][tag.loops[-1]],) = records
        place = self.state.as_dict("place")  # of each input's head, and of the next output
        while all(place.get(name, 0) in waiting[name] for name in self.inputs):
            heads = {name: waiting[name][place.get(name, 0)] for name in self.inputs}
            least = min(heads.values())
            self.send_by("out", [least], tag.in_round(place.get("out", 0)))
            place["out"] = place.get("out", 0) + 1
            for name, head in heads.items():
                if head == least:
                    del waiting[name][place.get(name, 0)]
                    place[name] = place.get(name, 0) + 1
