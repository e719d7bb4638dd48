"""Fuzz one parser: `python -m tests.fuzz TARGET --seconds N`. Guided by coverage if atheris is installed."""

import argparse
import contextlib
import os
import sys
import time
import traceback
from collections import Counter
from itertools import count
from pathlib import Path
from random import Random

from tests.forwarder.damage import damaged

try:
    import atheris
except ImportError:
    atheris = None

with atheris.instrument_imports(include=["iceflow"]) if atheris else contextlib.nullcontext():
    from tests.fuzz.targets import MAX_INPUT_BYTES, TARGETS, attempt

TRACED_ONE_IN = 100  # tracemalloc is slow, and itself leaks at each start; libFuzzer's limit covers the other inputs


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=60, help="of CPU time")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--work", type=Path, default=Path("build/fuzz"), help="holds the corpus and failing inputs")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="read only this input")
    options = parser.parse_args()
    name, target, outcomes = options.target, TARGETS[options.target], Counter()
    if options.replay:
        print("parsed" if attempt(target, options.replay.read_bytes()) else "refused")
        return
    corpus = options.work / name
    corpus.mkdir(parents=True, exist_ok=True)
    deadline = time.process_time() + options.seconds

    def leave(code, how):
        """Under libFuzzer there is no other way out."""
        tally = f"{outcomes[True]} parsed, {outcomes[False]} refused"
        print(f"{name}: {how} ({tally}; {'guided by coverage' if atheris else 'blind'})", flush=True)
        os._exit(code)

    def one(data):
        try:
            outcomes[attempt(target, data, traced=outcomes.total() % TRACED_ONE_IN == 0)] += 1
        except Exception:
            traceback.print_exc()
            (failure := options.work / f"{name}.failure").write_bytes(data)
            leave(1, f"FAILED; see it again with --replay {failure}")
        if time.process_time() > deadline:
            leave(0, f"nothing found in {options.seconds:g} s of CPU")

    if atheris:
        for number, sample in enumerate(target.samples):
            (corpus / f"sample-{number}").write_bytes(sample)
        flags = [f"-seed={options.seed}", f"-max_len={MAX_INPUT_BYTES}", f"-artifact_prefix={corpus}.", "-verbosity=0"]
        atheris.Setup([sys.argv[0], *flags, "-rss_limit_mb=512", str(corpus)], one)
        atheris.Fuzz()
    random = Random(options.seed)
    for number in count():
        data = random.choice(target.samples)
        for _ in range(1 + number % 3):
            data = damaged(data, random)
        one(data)


main()
