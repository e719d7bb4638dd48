"""read -> work -> write, without end. The file `mode` says what `work` does with each record; `fail` breaks `read`."""

import time
from pathlib import Path

import iceflow as ice


class Numbers(ice.io.Source):
    endless = True

    def __init__(self, fail):
        self.fail = fail

    def read(self):
        if self.fail.exists():
            raise ValueError("<b>told</b> to fail")
        return list(range(20))


class Work(ice.Actor):
    def __init__(self, mode):
        self.mode = mode

    def on_recv(self, port, records, tag):
        mode, seconds = self.mode.read_text(), 0.002 * len(records)
        end = time.monotonic() + seconds
        while mode == "compute" and time.monotonic() < end:
            pass
        time.sleep(max(end - time.monotonic(), 0))
        self.send_by("out", records, tag)


def build(directory: Path) -> ice.Flow:
    flow = ice.Flow("slow")
    worked = flow.source(Numbers(directory / "fail"), name="read").apply(Work(directory / "mode"), name="work")
    worked.sink(ice.io.Lines(str(directory / "out")), name="write")
    return flow
