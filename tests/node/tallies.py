"""Counts the numbers of a file by key into another file, slowly for as long as `directory` holds the file `slow`."""

import time
from pathlib import Path

import iceflow as ice

KEYS = 101


class Unkeyed(ice.Actor):
    def on_recv(self, port, records, tag):
        self.state.as_dict("seen")["last"] = records[-1]


def build(directory: Path, most: int = 1, unscalable: bool = False) -> ice.Flow:
    def tally(count, number):
        if (directory / "slow").exists():
            time.sleep(0.01)
        return count + 1, [(number, count + 1)]

    flow = ice.Flow("tallies")
    lines = flow.source(ice.io.Lines(directory / "in"), name="read")
    pairs = lines.map(lambda line: (int(line) % KEYS, int(line)))
    tallied = pairs.stateful(tally, 0, name="tally", instances={"min": 1, "max": most}, buffer_seconds=0.3, retain=True)
    tallied.map(lambda row: row[1]).sink(ice.io.Lines(directory / "out"), name="write")
    if unscalable:
        pairs.apply(Unkeyed(), name="hoard", instances={"min": 1, "max": 3})
        pairs.iterate(lambda loop, again: again.filter(lambda pair: False, name="circle"))
    return flow
