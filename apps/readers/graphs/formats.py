"""Parsing what the comments at the top of a KONECT, Matrix Market or SNAP file declare about its graph."""

import re
from typing import NamedTuple

KONECT, MATRIX_MARKET = "KONECT", "Matrix Market"

BANNER = re.compile(r"\s*%+\s*(MatrixMarket\b.*|(a?sym|bip)(\s+\S+)?\s*)", re.IGNORECASE)

_KONECT_SIZES = re.compile(r"\s*%\s*([0-9]{1,18})\s+([0-9]{1,18})\s+([0-9]{1,18})\s*")
_MATRIX_SIZES = re.compile(r"\s*([0-9]{1,18})\s+([0-9]{1,18})\s+([0-9]{1,18})\s*")
_SNAP_UNDIRECTED = re.compile(r"\s*#\s*undirected\b", re.IGNORECASE)
_MATRIX_FIELDS = ("pattern", "integer", "real", "double", "complex")
_MIRRORS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}


class Declaration(NamedTuple):
    """What a file declares about its graph. The defaults describe a plain list of directed edges."""

    format: str = ""  # KONECT or MATRIX_MARKET; SNAP's files are plain lists with comments
    values: str = ""  # the format's word for what follows the two ids, such as "pattern" or "posweighted"
    mirror: int = 0  # unless 0, each edge also leads back, with its weight multiplied by this
    bipartite: bool = False  # the two columns number different nodes
    edges: int | None = None  # the declared number of rows
    sources: int = 0  # if the file declares its sizes, the ids in the first column are 1 to this
    targets: int = 0

    @property
    def weighted(self) -> bool:
        return self.values not in ("", "pattern", "unweighted")

    @property
    def awaits_sizes(self) -> bool:
        return self.format == MATRIX_MARKET and self.edges is None

    def after(self, line: str) -> "Declaration":
        """Return the declaration updated by a line above the first edge. Raise `ValueError` if the line is unusable."""
        if not self.format and BANNER.fullmatch(line):
            words = line.replace("%", " ").lower().split()
            return _matrix_market(words[1:]) if words[0] == "matrixmarket" else _konect(words)
        if self.format == KONECT and self.edges is None and (sizes := _KONECT_SIZES.fullmatch(line)):
            return self._replace(edges=int(sizes[1]), sources=int(sizes[2]), targets=int(sizes[3]))
        if self.awaits_sizes and line.strip() and not line.lstrip().startswith("%"):
            if not (sizes := _MATRIX_SIZES.fullmatch(line)):
                raise ValueError("a Matrix Market file has its numbers of rows, columns and entries here; add them")
            rows, columns, entries = map(int, sizes.groups())
            sized = self._replace(edges=entries, sources=rows, targets=columns)
            return sized if rows == columns else sized._replace(bipartite=True, mirror=1)
        return self._replace(mirror=1) if not self.format and _SNAP_UNDIRECTED.match(line) else self


def _konect(words: list[str]) -> Declaration:
    return Declaration(KONECT, "".join(words[1:]), mirror=int(words[0] != "asym"), bipartite=words[0] == "bip")


def _matrix_market(words: list[str]) -> Declaration:
    match words:
        case ["matrix", "coordinate", field, symmetry] if field in _MATRIX_FIELDS and symmetry in _MIRRORS:
            return Declaration(MATRIX_MARKET, field, _MIRRORS[symmetry])
        case ["matrix", "array", *_]:
            raise ValueError(
                "this Matrix Market file has the dense `array` format, which lists no edges; "
                "save the matrix in the `coordinate` format"
            )
    raise ValueError(
        f"a Matrix Market graph begins with `%%MatrixMarket matrix coordinate`, one of {', '.join(_MATRIX_FIELDS)}, "
        f"and one of {', '.join(_MIRRORS)}; correct the line"
    )
