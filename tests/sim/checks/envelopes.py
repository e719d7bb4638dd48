"""The invariants about what envelopes hold: nothing before it is durable, and nothing beyond the reader's credit."""

from collections import Counter, defaultdict
from hashlib import sha256

from iceflow.codec.messages import decode
from iceflow.net.channels.session import CONTINUED, SEGMENT_HEADER
from iceflow.stream.envelopes.format import Envelope
from iceflow.stream.protocol.manifest import chain_hash
from tests.sim.process import Violation


class SessionTap:
    """Joins the segments that the sender of one session sends. Those that it sends while disconnected come late."""

    def __init__(self):
        self._segments = {}  # by number: whether it is continued, and its bytes
        self._joined = 0
        self._parts = []

    def take(self, content):
        """Yield the envelopes that this segment completes."""
        number, flags = SEGMENT_HEADER.unpack_from(content)
        segment = (flags & CONTINUED, content[SEGMENT_HEADER.size :])
        if self._segments.setdefault(number, segment) != segment:
            raise Violation(f"two contents: segment {number} of a session")
        while self._joined + 1 in self._segments:
            self._joined += 1
            is_continued, part = self._segments[self._joined]
            self._parts.append(part)
            if not is_continued:
                parts, self._parts = self._parts, []
                yield decode(b"".join(parts), Envelope)


class EnvelopeChecker:
    """`committed_log(stream)` returns the `CommittedLog` of a `StreamId`, and `budget(stream)` its greatest credit."""

    def __init__(self, committed_log, budget, sessions=None):
        self._committed_log, self._budget = committed_log, budget
        self.sessions = defaultdict(SessionTap) if sessions is None else sessions  # by prefix
        # The greatest that each stream's reader has ever sent. Its producer cannot know of more.
        self._acknowledged, self._credit = Counter(), Counter()

    def on_segment(self, session, content):
        for envelope in self.sessions[session].take(content):
            self.on_envelope(envelope)

    def on_envelope(self, envelope):
        for grant in (grant for grant in envelope.grants if grant.stream.log != "commits"):
            self._check_grant(grant, self._committed_log(grant.stream))
        for entry in (entry for entry in envelope.entries if entry.stream.log != "commits"):
            log = self._committed_log(entry.stream)
            self._check_content(entry, log)
            self._check_credit(entry, log)

    def _check_grant(self, grant, log):
        stream, number = grant.stream, grant.acknowledged
        if number > log.read[stream.reader] or (number and grant.chain != chain_hash(log.contents[number - 1])):
            raise Violation(f"acknowledged before it was committed: entry {number} of {log}")
        if grant.size_bytes > self._budget(stream):
            raise Violation(f"no room: {stream.reader} has granted {grant.size_bytes} bytes for {log}")
        self._acknowledged[stream] = max(self._acknowledged[stream], number)
        self._credit[stream] = max(self._credit[stream], grant.size_bytes)

    def _check_content(self, entry, log):
        if entry.last > len(log.contents) or log.contents[entry.number - 1 : entry.number] != [entry.content]:
            raise Violation(f"seen before it was committed: entry {entry.number} of {entry.last} in {log}")
        if entry.payloads:
            digests = [listed.digest for listed in log.manifests[entry.number - 1].objects if listed.inline is None]
            if [sha256(payload).digest() for payload in entry.payloads] != digests:
                raise Violation(f"two contents: the objects that ride with entry {entry.number} of {log}")

    def _check_credit(self, entry, log):
        """The first entry may be of any size, and so may the last one if its objects stay behind."""
        credit, acknowledged = self._credit[entry.stream], self._acknowledged[entry.stream]
        counted = entry.number if entry.payloads else entry.number - 1
        if not credit or (entry.number > acknowledged + 1 and log.costs[counted] - log.costs[acknowledged] > credit):
            raise Violation(
                f"sent beyond the credit: entry {entry.number} of {log}, on {credit} bytes after entry {acknowledged}"
            )
