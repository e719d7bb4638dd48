"""News of a source's splits, such as the files of a glob, on its way to the `with_time` steps that need it.

It travels between the records, in their order. On an edge it is a batch of one record that starts with a marker.
"""

from collections.abc import Collection
from typing import Any, NamedTuple, Self

SPLITS = "iceflow.splits"  # stands in for a port's name, in which there is never a dot

_MARKER = b"\x00iceflow: splits"


class SplitNews(NamedTuple):
    current: str | None = None  # the split that the records after this come from, if that changes
    open: Collection[str] | None = None  # all the splits that may give more, if that is told
    silent: Collection[str] = ()  # those that have just been found to have nothing new. This crosses no edge
    repeats: bool = False  # it has nothing new but `silent`

    def as_batch(self) -> list[Any]:
        return [(_MARKER, self.current, None if self.open is None else list(self.open))]

    @classmethod
    def from_batch(cls, batch: list[Any]) -> Self:
        return cls(*batch[0][1:])


def split_news_in(batch: list[Any]) -> SplitNews | None:
    if len(batch) == 1 and type(news := batch[0]) is tuple and news and type(news[0]) is bytes and news[0] == _MARKER:
        return SplitNews.from_batch(batch)
    return None
