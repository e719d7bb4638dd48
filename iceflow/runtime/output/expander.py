"""Running the fused steps that can make much from little, for as long as the turn has room for their results."""

from typing import Protocol, TypeGuard

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import Sharing
from iceflow.model.tags import Tag
from iceflow.runtime.actors.program import Expand, Fused, Transform
from iceflow.runtime.output.expansion import Expansion, LongCall, Reject, WaitFor
from iceflow.runtime.output.piece_size import PieceSize
from iceflow.runtime.output.postponed import PostponedWork
from iceflow.runtime.output.router import Router
from iceflow.runtime.output.transforms import apply_to_rows

_TURN_BYTES = 8 * 2**20  # of encoded output
_TURN_RESULTS = 2**21  # even if later steps leave little of them
_FIRST_PIECE, _LARGEST_PIECE = 64, 2**15  # in results; a piece then stays in the CPU's cache
_OWNED = Sharing.OWNED  # looking up a member of an enum is slow


def can_make_much(step: Fused) -> TypeGuard[Transform]:
    """Whether the step is an `Expand`, or a map of rows, each of whose results may have any size."""
    is_map = type(step) is Transform and step.role == "map" and step.per_record and not step.takes_columns
    return is_map or isinstance(step, Expand)


class LaterSteps(Protocol):
    """Where a step's results and its bad records go."""

    def pass_on(self, port: str, batch: RecordBatch, sharing: Sharing) -> None: ...

    def rejecter(self, step: Transform, tag: Tag) -> Reject | None: ...


class Expander:
    """Passes such a step's results on a piece at a time. When the turn is full, the rest of its input waits."""

    def __init__(self, postponed: PostponedWork, router: Router, wait_for: WaitFor, later: LaterSteps) -> None:
        """`later` holds this object, so it must be a weak proxy, or a worker program's finished steps would linger."""
        self.results_in_turn = 0
        self._postponed, self._router, self._wait_for = postponed, router, wait_for
        self._later = later
        self._piece_sizes: dict[str, PieceSize] = {}  # this and the next are by each step's output
        self._long_calls: dict[str, LongCall] = {}  # for the first batch in the step's queue

    @property
    def has_room(self) -> bool:
        is_full = self._router.writer.pending_bytes > _TURN_BYTES or self.results_in_turn > _TURN_RESULTS
        return not is_full or self._postponed.must_finish

    def expand(self, step: Transform, batch: RecordBatch) -> None:
        """Take a step's next input, which nobody else holds."""
        if step.to in self._postponed.queues:
            self._postponed.append(step.to, "", batch)
        else:
            self._begin(step, batch)
        if self._postponed.queues:
            self.go_on(step)

    def go_on(self, step: Transform) -> None:
        """Work on the step's queue until it is empty or the turn is full."""
        while step.to in self._postponed.queues and self.has_room:
            has_begun = step.to in self._long_calls or self._postponed.progress(step.to) is not None
            if has_begun and isinstance(step, Expand):
                self._continue_long_call(step)
            else:
                self._begin(step, self._postponed.pop(step.to)[1])

    def _begin(self, step: Transform, batch: RecordBatch) -> None:
        """Work on a batch that comes before all in the step's queue, and put what is left of it at the front."""
        if isinstance(step, Expand):
            self._begin_expansion(step, batch)
        else:
            self._begin_map(step, batch)

    def _begin_map(self, step: Transform, batch: RecordBatch) -> None:
        """The slices in which a map is first tried out are joined again, so later steps get full batches."""
        size, reject = self._piece_size(step), self._later.rejecter(step, batch.tag)
        at, records = 0, len(batch.rows)
        if records <= size.next and not size.is_far_larger_than(batch.rows, 0):  # as for each of many small epochs
            size.note((results := apply_to_rows(step, batch, self._wait_for, reject)).rows)
            if results:
                self._later.pass_on(step.to, results, _OWNED)
            return
        while at < records:
            if size.is_far_larger_than(batch.rows, at) and not self.has_room:
                self._postponed.prepend(step.to, "", batch.slice(at, records))
                return
            start, piece = at, []
            while at < records and at - start < size.fitting:
                end = min(at + size.next, start + size.fitting, records)
                part, at = batch if end - at == records else batch.slice(at, end), end
                if results := apply_to_rows(step, part, self._wait_for, reject):
                    size.note(results.rows)
                    piece.append(results)
            if piece:
                self._later.pass_on(step.to, RecordBatch.concat(piece), _OWNED)

    def _begin_expansion(self, step: Expand, batch: RecordBatch) -> None:
        expansion = Expansion(step, batch, self._wait_for, self._later.rejecter(step, batch.tag))
        while not expansion.is_done and expansion.long_call is None and self.has_room:
            self._pass_on(step, expansion.next_piece(self._piece_size(step).next), Sharing.REPEATED)
        if not expansion.is_done:
            self._postponed.prepend(step.to, "", expansion.rest())
        if (call := expansion.long_call) is not None:
            self._postponed.prepend(step.to, "", call.given, whole=True)
            self._long_calls[step.to] = call

    def _continue_long_call(self, step: Expand) -> None:
        postponed, call = self._postponed, self._long_calls.pop(step.to, None)
        if call is None:
            progress = postponed.progress(step.to)
            assert progress is not None
            call = LongCall.interrupted(step, postponed.first(step.to)[1], progress, self._wait_for)
        piece = call.next_piece(self._later.rejecter(step, call.given.tag))
        if call.has_ended:
            postponed.remove_first(step.to)
        else:
            postponed.set_progress(step.to, call.progress)
            self._long_calls[step.to] = call
        self._pass_on(step, piece, Sharing.SHARED)  # a later piece may have the same objects

    def _pass_on(self, step: Expand, piece: RecordBatch, sharing: Sharing) -> None:
        if results := len(piece.rows):
            self.results_in_turn += results
            self._piece_size(step).note(piece.rows)
            self._later.pass_on(step.to, piece, sharing)

    def _piece_size(self, step: Transform) -> PieceSize:
        if (size := self._piece_sizes.get(step.to)) is None:
            size = PieceSize(_FIRST_PIECE, _LARGEST_PIECE) if isinstance(step, Expand) else PieceSize()
            self._piece_sizes[step.to] = size
        return size
