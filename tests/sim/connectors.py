"""A source and a sink for simulations. What they stand for lies outside the process, and survives its crashes."""

import asyncio
import copy

from iceflow.engine.connectors import Sink, Source


class Listed(Source):
    """Reads a list, `batch` records at a time, taking `pause` seconds over each batch. Instances share it out.

    If it is `endless` it waits at the end of the list, to which a test may append; `end()` lets it finish.
    """

    splits = True

    def __init__(self, records, batch=8, pause=0.0, endless=False):
        self.records = records if isinstance(records, list) else list(records)
        self.endless = endless
        self._batch, self._pause = batch, pause
        self._outside = {"open": endless, "acknowledged": {}}

    def __deepcopy__(self, memo):
        return copy.copy(self)

    @property
    def acknowledged(self):
        """How many records have been read and committed."""
        return sum(self._outside["acknowledged"].values())

    def end(self):
        self._outside["open"] = False

    def open(self, context, position):
        self._share, self._shares, self._read = context.instance - 1, context.instances, position or 0

    def read(self):
        start = self._share + self._read * self._shares
        records = self.records[start : start + self._batch * self._shares : self._shares]
        if not records:
            return [] if self._outside["open"] else None
        self._read += len(records)
        return asyncio.sleep(self._pause, records) if self._pause else records

    def position(self):
        return self._read

    def acknowledge(self):
        self._outside["acknowledged"][self._share] = self._read


class Collect(Sink):
    """Writes each record once, like a file sink: at a restart it cuts back to its committed position.

    It takes `pause` seconds over each record. `files` has each instance's rows, which are (tag, record).
    """

    def __init__(self, pause=0.0):
        self.files = {}
        self._pause = pause

    def __deepcopy__(self, memo):
        return copy.copy(self)

    @property
    def rows(self):
        return [row for instance in sorted(self.files) for row in self.files[instance]]

    @property
    def records(self):
        return [record for _, record in self.rows]

    def open(self, context, position):
        self._file = self.files.setdefault(context.instance, [])
        del self._file[position or 0 :]

    def write(self, records, tag):
        self._file += [(tag, record) for record in records]
        return asyncio.sleep(self._pause * len(records)) if self._pause else None

    def flush(self):
        return len(self._file)
