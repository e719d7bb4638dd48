"""Putting records back into the order in which their sources read them, ahead of a `with_time`.

On their way from the source the records carry their *places* (see `Place`) where event times would be. So watermarks
tell how far all records have come, whichever instances got them, and whatever was filtered out.
"""

from collections.abc import Iterator
from itertools import groupby

from iceflow.codec.batch import RecordBatch
from iceflow.model.kinds import stored_as
from iceflow.model.tags import Tag, tag_fields
from iceflow.model.times import SplitNews
from iceflow.operators.basic import Operator
from iceflow.runtime.actors.actor import EventTimeUse
from iceflow.runtime.timers.service import Due

NEWS = "news"  # the input for `SplitNews`, which comes straight from the sources and has places too


@stored_as("Reorder")
class Reorder(Operator):
    """Sends each record once all that have earlier places are here. Records of one place keep their order.

    To the `with_time` after it, it is like a source: it says which origin and which split the records are from.
    """

    takes_columns = True
    origins = 1  # how many there are in the flow; set when the flow is compiled
    has_places = False  # set once its input carries them, so that no `with_time` before it sends its times there

    def why_fixed(self) -> str:
        return "it brings the records of each split together for with_time"

    def use_of_event_time(self) -> EventTimeUse:
        return "required" if self.has_places else "none"

    def on_start(self) -> None:
        self._stored = self.state.as_dict("waiting")
        # By their numbers, in order of arrival: the least place in a batch, its input, and the batch.
        self._waiting: dict[int, tuple[int, str, RecordBatch]] = {}
        for number in sorted(self._stored):
            port, *tag, value = self._stored.peek(number)
            batch = RecordBatch.from_value(value, Tag(*tag))
            self._waiting[number] = min(_places(batch)), port, batch
        self._held = self._earliest_tag()

    def on_batch(self, port: str, batch: RecordBatch) -> None:
        self._keep(next(reversed(self._waiting), 0) + 1, port, batch)
        if self._held is None or batch.tag.epoch < self._held.epoch:
            self._hold(batch.tag)

    def on_due(self, due: Iterator[Due]) -> None:
        """Its only timer is for the least place that waits."""
        for _ in due:
            self._send_before(self.context.timers.watermark)

    def _send_before(self, watermark: int) -> None:
        due: list[tuple[str, RecordBatch]] = []
        for number, (least, port, batch) in list(self._waiting.items()):
            if least >= watermark:
                self._await(least)
                continue
            if max(places := _places(batch)) < watermark:
                del self._waiting[number], self._stored[number]
            else:
                self._keep(number, port, batch.where([place >= watermark for place in places]))
                batch = batch.where([place < watermark for place in places])
            due.append((port, batch))
        self._send_in_order(due)
        self._hold(self._earliest_tag())

    def _keep(self, number: int, port: str, batch: RecordBatch) -> None:
        self._waiting[number] = min(_places(batch)), port, batch
        self._stored[number] = (port, *tag_fields(batch.tag), batch.to_value())
        self._await(self._waiting[number][0])

    def _await(self, place: int) -> None:
        if place < self.context.timers.next_in_event_time():
            self.context.timers.set(None, place)

    def _earliest_tag(self) -> Tag | None:
        return min((batch.tag for _, _, batch in self._waiting.values()), key=lambda tag: tag.epoch, default=None)

    def _hold(self, tag: Tag | None) -> None:
        self._held = tag
        self.context.hold(tag)

    def _send_in_order(self, due: list[tuple[str, RecordBatch]]) -> None:
        """Batches that can be joined are joined first, so that the records are picked in few and long runs."""
        alike: list[tuple[str, list[RecordBatch]]] = []
        places: list[int] = []
        kind_of: list[int] = []  # for each record, its group in `alike`
        positions: list[int] = []  # for each record, its position in that group
        sizes: list[int] = []
        kinds_of: dict[tuple[str, Tag], list[int]] = {}  # the groups of each input and tag
        for port, batch in due:
            kinds = kinds_of.setdefault((port, batch.tag), [])
            kind = next((kind for kind in kinds if alike[kind][1][0].can_extend(batch)), len(alike))
            if kind == len(alike):
                kinds.append(kind)
                alike.append((port, []))
                sizes.append(0)
            alike[kind][1].append(batch)
            places += _places(batch)
            kind_of += [kind] * len(batch)
            positions += range(sizes[kind], sizes[kind] + len(batch))
            sizes[kind] += len(batch)
        joined = [(port, RecordBatch.concat(batches).without_times()) for port, batches in alike]
        order = sorted(range(len(places)), key=places.__getitem__)
        origin_of = [place % self.origins for place in places]
        order.sort(key=origin_of.__getitem__)
        for origin, of_origin in groupby(order, origin_of.__getitem__):
            for kind, run in groupby(of_origin, kind_of.__getitem__):
                port, batch = joined[kind]
                self._send_run(port, batch.take([positions[at] for at in run]), origin)

    def _send_run(self, port: str, run: RecordBatch, origin: int) -> None:
        if self.origins > 1:
            self.context.announce_splits(SplitNews(origin=origin), run.tag)
        if port != NEWS:
            self.send_batch("out", run)
            return
        for news in run.rows:
            self.context.announce_splits(SplitNews.from_batch([news]), run.tag)


def _places(batch: RecordBatch) -> list[int]:
    assert batch.times is not None
    return batch.times
