"""Hamming numbers, as the equation  h = 1 fby merge(2h, 3h, 5h).  configs/hamming.yaml wires the cycle.

The loop counter is a number's place in its stream: the t-th Hamming number, from 0, has the counter t.
"""

import iceflow as ice


class FollowedBy(ice.Actor):
    """The `fby` operator: it sends `first`, and then `rest`, until it has sent `count` numbers.

    `rest` is the feedback edge, which raises the loop counter, so its t-th number becomes number t + 1 of the output.
    """

    inputs = ("first", "rest")

    def __init__(self, count: int) -> None:
        if count < 0:
            raise ice.ConfigError(f"count is how many numbers to give, so it cannot be {count}")
        self.count = count

    def on_recv(self, port: str, records: list[int], tag: ice.Tag) -> None:
        if tag.loops[-1] < self.count:
            self.send_by("out", records, tag)


class Times(ice.Actor):
    """Multiplies each number by `factor`."""

    def __init__(self, factor: int) -> None:
        self.factor = factor

    def on_recv(self, port: str, records: list[int], tag: ice.Tag) -> None:
        self.send_by("out", [self.factor * number for number in records], tag)


class OrderedMerge(ice.Actor):
    """Merges ascending streams and removes duplicates. Tags order each input, however its numbers arrive."""

    inputs = ("a", "b", "c")

    def on_start(self) -> None:
        self.waiting = {name: self.state.as_dict(name) for name in self.inputs}  # numbers by their place
        self.place = self.state.as_dict("place")  # the place of each input's next number, and of the next output

    def on_recv(self, port: str, records: list[int], tag: ice.Tag) -> None:
        waiting, place = self.waiting, self.place
        (waiting[port][tag.loops[-1]],) = records
        if tag.loops[-1] != place.get(port, 0):  # only an input's next number can let the merge go on
            return
        while all(place.get(name, 0) in waiting[name] for name in self.inputs):
            heads = [waiting[name][place.get(name, 0)] for name in self.inputs]
            least = min(heads)
            self.send_by("out", [least], tag.in_round(place.get("out", 0)))
            place["out"] = place.get("out", 0) + 1
            for name, head in zip(self.inputs, heads, strict=True):
                if head == least:
                    del waiting[name][place.get(name, 0)]
                    place[name] = place.get(name, 0) + 1
