"""Random flows that lose hosts as they run, and proof that these seeds notice when the protocol is broken."""

import pytest

from iceflow.runtime.committer import Committer
from iceflow.runtime.instance import Instance
from tests.sim.failover.seeds import run_seed
from tests.sim.process import Violation


def release_before_the_backups_have_it(monkeypatch):
    is_safe = Committer._is_safe
    monkeypatch.setattr(
        Committer, "_is_safe", lambda self, commit: is_safe(self, commit) or not commit.owes_after_commit
    )


def serve_the_tail_before_it_is_copied(monkeypatch):
    on_opened = Instance._on_opened

    def serve_at_once(self, loaded):
        on_opened(self, loaded)
        if self._uncopied is not None:
            self._uncopied = None
            self._on_loaded(loaded)

    monkeypatch.setattr(Instance, "_on_opened", serve_at_once)


@pytest.mark.parametrize("seed", range(17))
def test_a_flow_that_loses_hosts_ends_with_the_right_result(seed):
    assert run_seed(seed).story[-1].endswith("done")


@pytest.mark.parametrize("damage", [release_before_the_backups_have_it, serve_the_tail_before_it_is_copied])
def test_a_commit_that_is_seen_before_its_backups_have_it_fails(monkeypatch, damage):
    damage(monkeypatch)
    with pytest.raises(Violation, match="before it was committed") as failure:
        for seed in range(1, 60):
            run_seed(seed)
    assert failure.value.__notes__[-1].endswith("--failover")
