"""Follows a file of words. It counts each word, and writes it with the settings that two steps on two nodes saw."""

from pathlib import Path

import iceflow as ice


def build(directory: Path) -> ice.Flow:
    flow = ice.Flow("tunable")
    factor, password = flow.setting("factor", 1), flow.setting("password", "")

    def count(so_far, seen):
        return so_far + 1, [f"{seen} {factor.value} {len(password.value)}"]

    words = flow.source(ice.io.Lines(directory / "in", follow=True), name="read")
    counted = words.map(lambda word: ((word, len(word)), factor.value)).stateful(count, 0, name="count")
    counted.map(lambda pair: pair[1]).sink(ice.io.Lines(directory / "out"), name="write")
    return flow
