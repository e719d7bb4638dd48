"""A source pauses only when it has shown that it has caught up."""

import pytest

from iceflow.operators.connectors.source import PollInterval


def after_commits_of(seconds):
    interval = PollInterval()
    for _ in range(200):
        interval.committed(seconds)
    return interval


@pytest.mark.parametrize("reads", [[1] * 5, [20] * 5, [30, 20, 25], [5000, 40]])
def test_a_source_that_may_have_more_is_read_again_at_once(reads):
    assert not any(map(after_commits_of(0.001).after, reads))


@pytest.mark.parametrize(("commit", "pause"), [(0.0002, 0.0016), (0.05, 0.01)])
def test_a_slow_source_pauses_for_some_commits_but_never_long(commit, pause):
    interval = after_commits_of(commit)
    interval.after(10)
    interval.committed(3.0)
    assert interval.after(2) == pytest.approx(pause, rel=0.25)
