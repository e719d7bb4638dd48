"""Keyed state, windows, timers and a join over the numbers of a tap. The parameters make each kind of change."""

import operator

from taps import Tap

import iceflow as ice

KEYS = 3
BONUS = 0  # a test edits this line, as a change to the code


class EndlessTap(Tap):
    endless = True


def count_and_set_timer(ctx, n):
    ctx.state += 1
    if n % 7 == 0:
        ctx.set_timer(n + 6.5, name=str(n))


def tell_count(ctx, name):
    yield int(name), ctx.state


def build(
    weight: int = 1,
    instances: int = 2,
    buffer_seconds: float = 1.0,
    window: int = 10,
    totals: bool = True,
    extra: bool = False,
    detour: bool = False,
    endless: bool = False,
) -> ice.Flow:
    def add(total, n):
        return total + weight + BONUS, [(n, total + weight + BONUS)]

    flow = ice.Flow("meters")
    numbers = flow.source((EndlessTap if endless else Tap)("tap"), name="read")
    if extra or detour:
        numbers = numbers.filter(lambda n: n >= 0).map(abs, name="pass", buffer_seconds=0.5)
    pairs = numbers.with_time(lambda n: n, lateness=0).map(lambda n: (n % KEYS, n))
    options = {"instances": instances, "buffer_seconds": buffer_seconds}
    windows = pairs.window(ice.Fixed(window)).reduce(operator.add, name="windows", **options)
    timers = pairs.process(count_and_set_timer, tell_count, initial=0, name="timers", **options)
    firsts, seconds = pairs.filter(lambda pair: pair[1] % 4 == 0), pairs.filter(lambda pair: pair[1] % 4 == 1)
    rows = [
        windows.map(lambda row: ("window", row[0][0], int(row[0][1][0]), row[1])),
        timers.map(lambda row: ("timer", *row[1])),
        firsts.join(seconds, within=(0, 12), name="join", **options).map(lambda row: ("join", *row[1])),
    ]
    if totals:
        rows.append(pairs.stateful(add, 0, name="totals", **options).map(lambda row: ("total", *row[1])))
    if extra:
        counted = pairs.stateful(lambda count, n: (count + 1, [(n, count + 1)]), 0, name="extra")
        rows.append(counted.map(lambda row: ("extra", *row[1])))
    rows[0].merge(*rows[1:]).sink(ice.io.Jsonl("out"), name="write")
    return flow
