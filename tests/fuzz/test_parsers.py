"""A short, seeded form of `python -m tests.fuzz`."""

import subprocess
import sys
from collections import Counter
from pathlib import Path
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iceflow.model.records import encode_batch
from tests.forwarder.damage import damaged
from tests.fuzz.targets import TARGETS, Target, attempt
from tests.model.test_records import values

seeded = settings(derandomize=True, deadline=None, database=None)
every_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


@every_target
def test_the_samples_are_good_inputs(target):
    assert all(attempt(target, sample) for sample in target.samples)


@every_target
def test_damaged_inputs_parse_or_are_malformed_within_bounds(target):
    random = Random(1)
    outcomes = Counter(attempt(target, damaged(random.choice(target.samples), random)) for _ in range(2000))
    assert min(outcomes[True], outcomes[False]) > 50


@seeded
@given(st.lists(values, max_size=3), st.integers())
def test_any_batch_parses_and_its_damaged_copies_do_no_harm(batch, seed):
    random, raw = Random(seed), encode_batch(batch)
    assert attempt(TARGETS["records"], b"\0\0" + raw)
    for _ in range(10):
        attempt(TARGETS["records"], b"\0\0" + damaged(raw, random))


def test_other_exceptions_and_large_allocations_count_as_findings():
    with pytest.raises(IndexError):
        attempt(Target(lambda data: data[5], []), b"")
    with pytest.raises(AssertionError, match="memory"):
        attempt(Target(lambda data: bytes(2**26), []), b"")


def test_the_command_fuzzes_a_target(tmp_path):
    command = [sys.executable, "-m", "tests.fuzz", "windows", "--seconds", "0.2", "--work", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("windows: nothing found")
