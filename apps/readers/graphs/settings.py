"""What the parts of the reader of edge files share: the user's options, and what a file has shown so far."""

from dataclasses import dataclass
from typing import Any, Literal

from ..notation import Notation
from .formats import Declaration
from .headers import Doubt

Edge = tuple[Any, ...]  # from and to. With `weighing="used"`, also (from, to, weight) and a lone (node,)
Header = bool | Literal["auto"]
Weights = Literal["auto", "use", "ignore"]
Weighing = Literal["unsupported", "irrelevant", "used"]


@dataclass(frozen=True)
class EdgeOptions:
    delimiter: str | None
    header: Header
    weights: Weights
    sides: str
    weighing: Weighing
    notation: Notation


@dataclass
class Progress:
    """What is known of one file so far. It is stored as a tuple, so new fields go at the end."""

    delimiter: str | None = None  # None until the first row
    quoted: bool = False  # quotes are syntax, and not part of an id
    width: int = 2  # the fields of the first row
    declared: Declaration = Declaration()  # noqa: RUF009  (it is immutable)
    header: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()  # the last line that `skip` left out, if it was not blank
    doubt: Doubt | None = None
    rows: int = 0  # counted only if the file has a format
    numbered: bool = True  # every id has been within the declared sizes
    hash_comment: int = 0  # the first line in which a word directly follows the #
    hash_id: bool = False  # some id begins with #
    whole_ids: bool | None = None  # the first edge joins two whole numbers
    finished: bool = False
