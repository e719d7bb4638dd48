"""What the parts of the `Edges` source share: the user's options, and what is known about the current file."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from iceflow.io.notation import Notation

from .formats import Declaration
from .headers import PossibleHeader

Edge = tuple[Any, ...]  # from and to. With `weighing="used"`, also (from, to, weight) and a lone (node,)
Header = bool | Literal["auto"]
Weights = Literal["auto", "use", "ignore"]
Weighing = Literal["unsupported", "irrelevant", "used"]


@dataclass(frozen=True)
class EdgeOptions:
    """The arguments of `Edges` that say how rows become edges."""

    delimiter: str | None
    header: Header
    weights: Weights
    sides: str
    weighing: Weighing
    notation: Notation


class EdgeFileState(msgspec.Struct, array_like=True):
    """What is known about one file so far. It is stored by position, so new fields go at the end."""

    delimiter: str | None = None  # None until the first row
    quoted: bool = False  # quotes are syntax, and not part of an id
    width: int = 2  # the number of fields in the first row
    declared: Declaration = Declaration()
    header: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()  # the last line that `skip` left out, if it was not blank
    possible_header: PossibleHeader | None = None
    rows: int = 0  # the number of rows, which is counted only if the file declares a format
    numbered: bool = True  # every id has been within the declared sizes
    hash_comment: int = 0  # the number of the first comment line with a word directly after its #
    hash_id: bool = False  # some id begins with #
    whole_ids: bool | None = None  # the first edge joins two whole numbers
    finished: bool = False
