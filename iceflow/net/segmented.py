"""Small documents as `<name>/seg=<n>` packets that are each signed."""

from collections.abc import Callable

from iceflow.model.errors import Malformed
from iceflow.net.ask import Ask
from iceflow.net.endpoint import Endpoint, Request
from iceflow.net.name import SEGMENT, Name, read_number, segment, split
from iceflow.net.packet import Data
from iceflow.net.signing import Signer, Trust

_SEGMENT_BYTES = 7000
_MOST_SEGMENTS = 2048
_KEPT_DOCUMENTS = 8  # full: the oldest can no longer be fetched


class Documents:
    """Answers for the last few documents that were added."""

    def __init__(self, trust: Trust) -> None:
        self._trust = trust
        self._documents: dict[Name, tuple[bytes, dict[int, bytes]]] = {}

    def add(self, name: Name, content: bytes) -> None:
        self._documents[name] = (content, {})
        if len(self._documents) > _KEPT_DOCUMENTS:
            del self._documents[next(iter(self._documents))]

    def answer(self, request: Request, make: Callable[[], bytes] | None = None) -> None:
        """`make` gives the content of a document whose first segment is asked for before it was added."""
        last = split(request.name)[-1]
        name, number = request.name[: -len(last)], read_number(last, SEGMENT)
        if name not in self._documents and make is not None and number == 0:
            self.add(name, make())
        content, signed = self._documents.get(name, (b"", {}))
        final = (len(content) - 1) // _SEGMENT_BYTES
        if number <= final:
            if number not in signed:
                part = content[number * _SEGMENT_BYTES : (number + 1) * _SEGMENT_BYTES]
                signed[number] = self._trust.sign(request.name, part, final_block=segment(final))
            request.reply(signed[number])


class AskDocument:
    """Fetches a document that the node `speaker` signed, until it has it or is cancelled.

    If `on_content` raises `Malformed`, that is counted, and the fetch ends.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        trust: Trust,
        name: Name,
        on_content: Callable[[bytes], None],
        *,
        hint: Name,
        speaker: str,
    ) -> None:
        parts: list[bytes] = []

        def ask() -> Ask:
            return Ask(endpoint, trust, name + segment(len(parts)), on_data, hint=hint, speaker=speaker)

        def on_data(data: Data, signer: Signer) -> None:
            final = read_number(data.final_block or b"", SEGMENT)
            if final >= _MOST_SEGMENTS:
                raise Malformed(f"a document of more than {_MOST_SEGMENTS} segments")
            parts.append(data.content)
            if len(parts) <= final:
                self._ask = ask()
                return
            try:
                on_content(b"".join(parts))
            except Malformed as error:
                endpoint.drops.count("malformed", name, str(error))

        self._ask = ask()

    def cancel(self) -> None:
        self._ask.cancel()
