"""Running the fused steps that can make much from little, for as long as the turn has room for their results."""

from collections.abc import Callable

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import Sharing
from iceflow.codec.sizes import approximate_size
from iceflow.model.tags import Tag
from iceflow.runtime.actors.program import Expand
from iceflow.runtime.output.expansion import Expansion, LongCall, Reject, WaitFor, reject_call
from iceflow.runtime.output.postponed import PostponedWork
from iceflow.runtime.output.router import Router

_TURN_BYTES = 8 * 2**20  # of encoded output
_TURN_RESULTS = 2**21  # even if later steps leave little of them
_FIRST_PIECE, _LARGEST_PIECE = 64, 2**15  # in results; a piece then stays in the CPU's cache
_PIECE_BYTES = 4 * 2**20
_GROWTH = 16


class Expander:
    """Passes an `Expand` step's results on a piece at a time. When the turn is full, the rest of its input waits.

    `send(port, batch, sharing)` passes a piece on, and `rejecter(step, tag)` gives the handler for bad records.
    """

    def __init__(
        self,
        postponed: PostponedWork,
        router: Router,
        wait_for: WaitFor,
        send: Callable[[str, RecordBatch, Sharing], None],
        rejecter: Callable[[Expand, Tag], Reject | None],
    ) -> None:
        self.results_in_turn = 0
        self._postponed, self._router, self._wait_for = postponed, router, wait_for
        self._send, self._rejecter = send, rejecter
        self._piece_sizes: dict[str, int] = {}  # this and the next are by each step's output
        self._long_calls: dict[str, LongCall] = {}  # for the first batch in the step's queue
        self._unencoded_bytes = 0

    @property
    def has_room(self) -> bool:
        is_full = self._router.writer.pending_bytes > _TURN_BYTES or self.results_in_turn > _TURN_RESULTS
        return not is_full or self._postponed.must_finish

    def expand(self, step: Expand, batch: RecordBatch) -> None:
        """Take a step's next input, which nobody else holds."""
        if step.to in self._postponed.queues:
            self._postponed.append(step.to, "", batch)
        else:
            self._begin(step, batch)
        if self._postponed.queues:
            self.go_on(step)

    def go_on(self, step: Expand) -> None:
        """Work on the step's queue until it is empty or the turn is full."""
        while step.to in self._postponed.queues and self.has_room:
            if step.to in self._long_calls or self._postponed.progress(step.to) is not None:
                self._continue_long_call(step)
            else:
                self._begin(step, self._postponed.pop(step.to)[1])

    def _begin(self, step: Expand, batch: RecordBatch) -> None:
        """Expand a batch that comes before all in the step's queue, and put what is left of it at the front."""
        expansion = Expansion(step, batch, self._wait_for, self._rejecter(step, batch.tag))
        while not expansion.is_done and expansion.long_call is None and self.has_room:
            size = self._piece_sizes.get(step.to, _FIRST_PIECE)
            self._pass_on(step, expansion.next_piece(size), Sharing.REPEATED, size)
        if not expansion.is_done:
            self._postponed.prepend(step.to, "", expansion.rest())
        if (call := expansion.long_call) is not None:
            self._postponed.prepend(step.to, "", call.given, whole=True)
            self._long_calls[step.to] = call

    def _continue_long_call(self, step: Expand) -> None:
        postponed, call = self._postponed, self._long_calls.pop(step.to, None)
        try:
            if call is None:
                progress = postponed.progress(step.to)
                assert progress is not None
                call = LongCall.again(step, postponed.first(step.to)[1], progress, self._wait_for)
            piece = call.next_piece()
        except Exception as error:
            given = postponed.pop(step.to)[1]
            reject_call(given, error, self._rejecter(step, given.tag))
            return
        if call.has_ended:
            postponed.remove_first(step.to)
        else:
            postponed.set_progress(step.to, call.progress)
            self._long_calls[step.to] = call
        self._pass_on(step, piece, Sharing.SHARED, 1)  # a later piece may have the same objects

    def _pass_on(self, step: Expand, piece: RecordBatch, sharing: Sharing, full_size: int) -> None:
        """Send a piece. A full one also shows how large the results are, and so how many the next should have."""
        self.results_in_turn += (results := len(piece.rows))
        if results >= full_size:
            size = approximate_size(piece.rows, depth=4)
            self._piece_sizes[step.to] = max(min(_GROWTH * results, _LARGEST_PIECE, results * _PIECE_BYTES // size), 1)
            self._unencoded_bytes += size
        if results:
            self._send(step.to, piece, sharing)
        if self._unencoded_bytes > _TURN_BYTES:
            self._unencoded_bytes = 0
            self._router.flush()
