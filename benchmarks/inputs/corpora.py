"""The texts to count, made from Debian's packages `bible-kjv` and `dict-gcide`."""

import gzip
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import WORK

_GCIDE = Path("/usr/share/dictd/gcide.dict.dz")


def corpus(name: str) -> Path:
    """Return the path of a corpus, and make it if need be: `gcide`, or `kjvN` for N copies of the King James Bible."""
    path = WORK / name
    if not path.exists():
        if not (_GCIDE.exists() if name == "gcide" else shutil.which("bible")):
            sys.exit("the corpora need Debian's packages: apt-get install bible-kjv dict-gcide")
        WORK.mkdir(exist_ok=True)
        with path.with_suffix(".new").open("w", encoding="utf-8", newline="") as file:
            if name == "gcide":
                with gzip.open(_GCIDE, "rt", encoding="utf-8", errors="replace", newline="") as source:
                    shutil.copyfileobj(source, file)
            else:
                bible = subprocess.run(["bible", "-f", "gen1:1-rev22:21"], capture_output=True, text=True, check=True)
                for _ in range(int(name.removeprefix("kjv"))):
                    file.write(bible.stdout)
        path.with_suffix(".new").rename(path)
    return path
