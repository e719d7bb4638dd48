"""The flows of the stored fixtures. Each archive holds the copy that it was made with, and is resumed with that.

With $HOLD set, their sources stall and some of their steps block for ever, so that a kill meets a known state.
"""

import operator
import os
import threading
from collections import Counter
from functools import partial
from pathlib import Path

import iceflow as ice
from iceflow.model.errors import InputError

ROWS, HELD_AT, ROWS_PER_EPOCH, WINDOW, ROUNDS = 200, 140, 25, 30, 4
READINGS = [(f"sensor-{n % 7}", n, n * n % 101) for n in range(ROWS)]  # sensor, time, value


class Readings(ice.io.Source):
    """Gives ten readings at a time. With $HOLD it stalls at `HELD_AT`, and before the reading that $PAUSE_AT names."""

    def open(self, context, position):
        self.next = position or 0

    def read(self):
        is_paused = str(self.next) == os.environ.get("PAUSE_AT") and not Path("go").exists()
        if os.environ.get("HOLD") and (self.next == HELD_AT or is_paused):
            return []
        self.next += 10
        return READINGS[self.next - 10 : self.next] or None

    def position(self):
        return self.next


def hold(name):
    if os.environ.get("HOLD"):
        Path(f"held-{name}").touch()
        threading.Event().wait()


def add_up(total, reading):
    if reading[1] == 77:
        hold("totals")
    return total + reading[2], [total + reading[2]]


def totals_of(readings):
    keyed = readings.map(lambda reading: (reading[0], reading))
    return keyed.stateful(add_up, 0, name="totals", instances=2).map(lambda pair: ("total", *pair))


def expected_totals():
    totals = Counter()
    for sensor, _, value in READINGS:
        totals[sensor] += value
        yield f"total\t{sensor}\t{totals[sensor]}"


def double(pair):
    (sensor, epoch, rounds), value = pair
    if (sensor, epoch, rounds) == ("sensor-0", 2, 2):
        hold("loop")
    return (sensor, epoch, rounds + 1), 2 * value


def under_way() -> ice.Flow:
    def one_round(loop, pairs):
        return pairs.keyed_reduce(operator.add, name="round", instances=2).map(double)

    flow = ice.Flow("under-way")
    readings = flow.source(Readings(), epoch=lambda reading: reading[1] // ROWS_PER_EPOCH, name="read")
    pairs = readings.with_time(lambda reading: reading[1]).map(lambda reading: (reading[0], reading[2]))
    windows = pairs.window(ice.Fixed(WINDOW)).reduce(operator.add, name="windows", instances=2)
    windows = windows.map(lambda result: ("window", result[0][0], result[0][1][0], result[1]))
    entering = readings.map(lambda reading: ((reading[0], reading[1] // ROWS_PER_EPOCH, 0), reading[2]))
    doubled = entering.iterate(one_round, rounds=ROUNDS).map(lambda pair: ("loop", *pair[0], pair[1]))
    totals_of(readings).merge(windows, doubled).sink(ice.io.Lines("results.tsv"), name="write")
    return flow


def expected_under_way():
    windows, epochs = Counter(), Counter()
    for sensor, time, value in READINGS:
        windows[sensor, time // WINDOW * WINDOW] += value
        epochs[sensor, time // ROWS_PER_EPOCH] += value
    yield from expected_totals()
    yield from (f"window\t{sensor}\t{start}\t{total}" for (sensor, start), total in windows.items())
    yield from (f"loop\t{sensor}\t{epoch}\t{ROUNDS}\t{total << ROUNDS}" for (sensor, epoch), total in epochs.items())


def rescaling() -> ice.Flow:
    flow = ice.Flow("rescaling")
    totals_of(flow.source(Readings(), name="read")).sink(ice.io.Lines("results.tsv"), name="write")
    return flow


expected_rescaling = expected_totals


@ice.program
def program(flow: ice.WorkerFlow):
    numbers = flow.source(ice.io.Items(range(1, 5)), instances=flow.workers).cache()
    factor = numbers.all_reduce(operator.add).collect()[0]
    pairs = flow.source(Readings(), name="read").map(lambda reading: (reading[0], factor * reading[2]))
    sums = pairs.keyed_reduce(operator.add, name="sums", instances=flow.workers)
    sums.sink(ice.io.Lines("results.tsv"), name="write")


def expected_program():
    sums = Counter()
    for sensor, _, value in READINGS:
        sums[sensor] += 10 * value
    return [f"{sensor}\t{total}" for sensor, total in sums.items()]


def timed_pairs(flow):
    readings = flow.source(Readings(), epoch=lambda reading: reading[1] // ROWS_PER_EPOCH, name="read")
    return readings.with_time(lambda reading: reading[1], 0).map(lambda reading: (reading[0], reading[2]))


def window_row(kind, result):
    (sensor, (start, _)), value = result
    return kind, sensor, start, str(value)


def all_windows(flow):
    pairs, sliding, sessions = timed_pairs(flow), ice.Sliding(WINDOW, 12), ice.Sessions(10)
    results = {
        "sliding sum": pairs.window(sliding).reduce(operator.add, name="sums", instances=2),
        "sliding list": pairs.window(sliding).gather(instances=2),
        "session sum": pairs.window(sessions).reduce(operator.add),
        "session list": pairs.window(sessions).gather(),
        "join": pairs.window(ice.Fixed(WINDOW)).join(pairs),
    }
    first, *others = (windows.map(partial(window_row, kind)) for kind, windows in results.items())
    first.merge(*others).sink(ice.io.Lines("results.tsv"), name="write")


def windows() -> ice.Flow:
    all_windows(flow := ice.Flow("windows"))
    return flow


windows_program = ice.program(all_windows)


def values_in_windows(size, step):
    for sensor in {reading[0] for reading in READINGS}:
        for start in range(-size // step * step, ROWS, step):
            if values := [value for name, time, value in READINGS if name == sensor and 0 <= time - start < size]:
                yield sensor, start, values


def expected_windows():
    for sensor, start, values in values_in_windows(WINDOW, 12):
        yield from (f"sliding sum\t{sensor}\t{start}\t{sum(values)}", f"sliding list\t{sensor}\t{start}\t{values}")
    for sensor, _, values in values_in_windows(ROWS, ROWS):
        yield from (
            f"session sum\t{sensor}\t{sensor[-1]}\t{sum(values)}",
            f"session list\t{sensor}\t{sensor[-1]}\t{values}",
        )
    for sensor, start, values in values_in_windows(WINDOW, WINDOW):
        yield from (f"join\t{sensor}\t{start}\t{(left, right)}" for left in values for right in values)


def held_in_first_instance(result):
    if result[0] == ("sensor-0", (48, 78)):
        hold("lists")
    return window_row("sliding list", result)


def moving_windows() -> ice.Flow:
    flow = ice.Flow("moving")
    lists = timed_pairs(flow).window(ice.Sliding(WINDOW, 12)).gather(name="lists", instances=2)
    lists.map(held_in_first_instance).sink(ice.io.Lines("results.tsv"), name="write")
    return flow


def expected_moving_windows():
    return [line for line in expected_windows() if line.startswith("sliding list")]


def held_at_four(number):
    if number == 4:
        hold("sum")
    return number


def sums_by_all_reduce(flow):
    """In format 1, only `rooted` has a root. All wait for the instance that has the 4."""
    numbers = flow.source(ice.io.Items(range(1, 5)), instances=2).cache()
    numbers.collect()  # in a script, this fills the cache
    factor = numbers.all_reduce(operator.add).collect()[0]
    largest = numbers.all_reduce(max, name="largest").map(lambda most: ("largest", most))
    direct = numbers.map(held_at_four).all_reduce(operator.add).map(lambda total: ("direct", factor * total))
    rooted = numbers.map(operator.neg, instances=3).all_reduce(operator.add).map(lambda total: ("rooted", total))
    direct.merge(rooted, largest).sink(ice.io.Lines("results.tsv"), name="write")


reducing_program = ice.program(sums_by_all_reduce)


def reducing_script():
    flow = ice.Flow("reducing")
    sums_by_all_reduce(flow)
    flow.run(workers=2, state="state")


def expected_reducing():
    return ["direct\t100", "largest\t4"] * 2 + ["rooted\t-10"] * 3


def load(url: str, token: str) -> ice.Flow:
    """Skips one record. With $DOWN it fails, and quotes its secrets. $MEMORY sets a stored option."""

    def insert(group):
        if os.environ.get("DOWN"):
            raise InputError(f"{url} refused {token!r}")
        return group[0], sum(group[1])

    flow = ice.Flow("load")
    numbers = flow.source(ice.io.Items([1, 0, 2]), name="read").map(lambda n: 2 // n, name="invert", on_error="skip")
    groups = numbers.map(lambda n: ("sum", n)).keyed_gather(int(os.environ.get("MEMORY", 2**20)), name="group")
    groups.map(insert, name="insert").sink(ice.io.Lines("results.tsv"), name="write")
    return flow


KEPT = 90  # readings; each new one pushes an old one out


def changes_for(reading):
    """Most pairs have the key 0, so that format 1 gave its values a container of their own."""
    n = reading[1]
    return [((int(m % 8 == 0), m), diff) for m, diff in ((n, 1), (n - KEPT, -1)) if m >= 0]


def edge_of(pair):
    return pair[1] // 2, pair[1] // 2 + 1 + pair[1] % 3


def held_at_epoch_4(pair):
    if pair[1] == 120:
        hold("distinct")
    return pair[1]


def collections() -> ice.Flow:
    from iceflow.apps.components import components

    flow = ice.Flow("collections")
    readings = flow.source(Readings(), epoch=lambda reading: reading[1] // ROWS_PER_EPOCH, name="read")
    pairs = ice.Collection(readings.flat_map(changes_for))
    least = pairs.reduce(lambda _, numbers: [min(numbers)], name="smallest", instances=2)
    numbers = pairs.map(lambda pair: pair[1])
    results = {
        "distinct": pairs.distinct(name="distinct").map(held_at_epoch_4),
        "count": numbers.map(lambda n: n // 40).count(name="count", instances=2),
        "join": pairs.join(least, name="join", instances=2),
        "loop": numbers.iterate(lambda _, ns: ns.map(lambda n: n if n < 5 else n // 3).distinct(name="thirds")),
        "components": components(pairs.map(edge_of)),
    }
    first, *others = (
        result.changes(name=f"{name}-changes").map(lambda change, name=name: f"{name} {change}")
        for name, result in results.items()
    )
    first.merge(*others).sink(ice.io.Lines("results.tsv"), name="write")
    return flow


def expected_collections():
    import networkx as nx

    def thirds(n):
        return n if n < 5 else thirds(n // 3)

    before = set()
    for end in range(ROWS_PER_EPOCH, ROWS + 1, ROWS_PER_EPOCH):
        pairs = [(int(n % 8 == 0), n) for n in range(max(end - KEPT, 0), end)]
        least = {key: min(n for other, n in pairs if other == key) for key, _ in pairs}
        parts = nx.connected_components(nx.Graph(map(edge_of, pairs)))
        after = {
            *(("distinct", n) for _, n in pairs),
            *(("count", item) for item in Counter(n // 40 for _, n in pairs).items()),
            *(("join", (key, (n, least[key]))) for key, n in pairs),
            *(("loop", thirds(n)) for _, n in pairs),
            *(("components", (node, min(part))) for part in parts for node in part),
        }
        yield from (f"{name} {(record, 1 if (name, record) in after else -1)}" for name, record in before ^ after)
        before = after
