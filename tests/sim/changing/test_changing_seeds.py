"""Random flows that are changed as they run, and proof that these seeds notice when a protocol is broken."""

import pytest

from tests.sim.changing import breaks
from tests.sim.changing.seeds import run_seed
from tests.sim.process import Violation


@pytest.mark.parametrize("seed", range(6))
def test_a_flow_that_is_stopped_upgraded_and_restored_through_faults_ends_with_the_right_result(seed):
    assert run_seed(seed).story[-1].endswith("done")


@pytest.mark.parametrize("damage", [breaks.name_logs_without_the_edition, breaks.restore_with_the_same_run_id])
def test_a_name_that_is_used_again_after_an_upgrade_or_a_restore_fails(monkeypatch, damage):
    damage(monkeypatch)
    with pytest.raises(Violation, match="two contents") as failure:
        for seed in range(40):
            run_seed(seed)
    assert failure.value.__notes__[-1].endswith("--changing")
