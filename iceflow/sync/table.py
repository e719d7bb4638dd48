"""One member's entries, and how they compare with another member's summary."""

from itertools import takewhile
from typing import NamedTuple

from iceflow.net.packets.name import Name
from iceflow.sync.iblt import Iblt, key_of
from iceflow.sync.wire import MAX_NUMBER, MAX_STATE_BYTES, Entry, SyncSummary, deflate, entry_name, inflate

MAX_ENTRIES = 16384
_ENTRY_OVERHEAD_BYTES = 24  # at least the number and the framing of an entry in a reply
_REMEMBERED_SUMMARIES = 32  # full: the oldest is forgotten, and decoded if it comes again


class _Row(NamedTuple):
    seq: int
    key: int
    revision: int
    own: bool  # published here, so that others are unlikely to know a higher number


class Comparison(NamedTuple):
    """Keys hide their numbers: an entry that the other member lacks may be one that it has left behind."""

    offer: list[Entry]  # includes all that we have and it needs
    useful: bool  # something in `offer` is news to it
    behind: bool  # it has news for us
    foreign: bool  # it has entries that we do not, old or new
    own: bool  # something in `offer` was published here, so perhaps nobody else has it


class SyncTable:
    """The highest number of each prefix. Numbers only rise, and each rise is a new `revision`."""

    def __init__(self, expected_entries: int) -> None:
        self.revision = 0
        self._iblt = Iblt(expected_entries)
        self.iblt_bytes = self._iblt.size_bytes
        self._rows: dict[Name, _Row] = {}  # by rising revision; number 0 is a reserved place, outside the IBLT
        self._bytes = 0
        self._total = 0
        self._summary: SyncSummary | None = None
        self._revisions: dict[bytes, int] = {}  # of our recent summaries

    def get(self, prefix: Name) -> int:
        row = self._rows.get(prefix)
        return row.seq if row else 0

    def reserve(self, prefix: Name) -> bool:
        """Make a place for `prefix`. False if it has none and the table is full."""
        if prefix not in self._rows:
            size = self._bytes + len(prefix) + _ENTRY_OVERHEAD_BYTES
            if len(self._rows) >= MAX_ENTRIES or size > MAX_STATE_BYTES:
                return False
            self._bytes = size
            self._rows[prefix] = _Row(0, 0, self.revision, own=False)
        return True

    def advance(self, prefix: Name, seq: int, *, own: bool) -> None:
        """Raise a reserved prefix to `seq`, unless it is that far already."""
        old = self._rows[prefix]
        if seq <= old.seq:
            return
        if old.seq:
            self._iblt.erase(old.key)
        key = key_of(entry_name(prefix, seq))
        self._iblt.insert(key)
        self._total += seq - old.seq
        self.revision += 1
        del self._rows[prefix]
        self._rows[prefix] = _Row(seq, key, self.revision, own)
        self._summary = None

    def summary(self) -> SyncSummary:
        if self._summary is None:
            self._summary = SyncSummary(deflate(self._iblt.encode()), min(self._total, MAX_NUMBER))
            self._revisions[self._summary.iblt] = self.revision
            if len(self._revisions) > _REMEMBERED_SUMMARIES:
                del self._revisions[next(iter(self._revisions))]
        return self._summary

    def recent(self) -> list[bytes]:
        """The IBLTs of our last few summaries."""
        return list(self._revisions)

    def compare(self, other: SyncSummary) -> Comparison:
        """A state that we were in lately is recognised by its bytes, and may then differ by any amount."""
        behind = other.total > self.summary().total
        revision = self._revisions.get(other.iblt)
        if revision is not None:
            return self._offer(self._since(revision), useful=True, behind=False, foreign=False)
        difference = self._iblt.minus(inflate(other.iblt, self.iblt_bytes))
        if difference is None:
            return self._offer(self._since(0), useful=not behind, behind=behind, foreign=True)
        keys, lacking = set(difference.ours), len(difference.theirs)
        rows = [(prefix, row) for prefix, row in self._rows.items() if row.key in keys and row.seq] if keys else []
        # Each entry of ours that it has left behind shows as one key on either side, and adds to its total.
        useful = len(rows) > lacking or not behind or any(row.own for _, row in rows)
        behind = lacking > len(rows) or (behind and lacking > 0)
        return self._offer(rows, useful=useful, behind=behind, foreign=lacking > 0)

    def _since(self, revision: int) -> list[tuple[Name, _Row]]:
        recent = takewhile(lambda item: item[1].revision > revision, reversed(self._rows.items()))
        return [(prefix, row) for prefix, row in recent if row.seq]

    @staticmethod
    def _offer(rows: list[tuple[Name, _Row]], *, useful: bool, behind: bool, foreign: bool) -> Comparison:
        offer = [(prefix, row.seq) for prefix, row in rows]
        return Comparison(offer, useful and bool(offer), behind, foreign, own=any(row.own for _, row in rows))
