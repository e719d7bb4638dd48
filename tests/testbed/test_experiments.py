"""The experiments check their outputs, and write a result and a plot."""

import json
import subprocess
import sys
import zlib
from pathlib import Path
from xml.etree import ElementTree

import pytest

from iceflow import FlowError
from iceflow.cli.commands.testbed.experiment import EXPERIMENTS
from iceflow.testbed import experiments
from iceflow.testbed.experiments.lab import Lab
from iceflow.testbed.experiments.traffic.transfer import check
from iceflow.testbed.experiments.traffic.workload import Receipt, Workload
from tests.testbed.support import require

RESULTS = Path(__file__).parents[2] / "docs/results"
LOAD = Workload(10, burst=3)


def command(*arguments, cwd):
    words = [sys.executable, "-m", "iceflow", "testbed", "experiment", *arguments]
    return subprocess.run(words, cwd=cwd, capture_output=True, text=True, timeout=170)


def quick(name, backend, tmp_path):
    require(backend, embedded=True)
    done = command(name, "--quick", "--embedded", "--backend", backend, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == [f"{name}/{name}.json", f"{name}/{name}.svg"]
    assert ElementTree.parse(tmp_path / name / f"{name}.svg").getroot().tag.endswith("svg")
    result = json.loads((tmp_path / name / f"{name}.json").read_text())
    assert (result["experiment"], result["backend"], result["quick"]) == (name, backend, True)
    return result


def test_every_record_crosses_a_partition_that_heals(tmp_path):
    (row,) = quick("partition", "local", tmp_path)["rows"]
    assert row["records"] == sum(row["arrivals"]["near"]) == sum(row["arrivals"]["far"]) == 300
    assert row["cut_at"] < row["healed_at"]


def test_a_backup_gives_results_while_the_host_of_the_state_is_cut_off(tmp_path):
    (row,) = quick("failover", "local", tmp_path)["rows"]
    assert row["records"] == sum(row["arrivals"]) == 400
    logs = "".join(path.read_text() for path in (tmp_path / "failover/logs").rglob("node.log"))
    assert "backups take over work/1" in logs


def test_goodput_is_measured_beside_tcp_and_never_exceeds_the_link(tmp_path):
    result = quick("goodput", "netns", tmp_path)
    rates = result["rows"][0]["goodput_mbits"]
    assert "iceflow" in rates and len(rates) > 1
    assert all(0 <= rate < result["settings"]["mbits"] for rate in rates.values())


def receipts(*numbers):
    return [Receipt(number, 0.0, 1.0, zlib.crc32(LOAD.payload(number)), 0) for number in numbers]


@pytest.mark.parametrize(
    ("got", "complaint"),
    [
        (receipts(0, 1, 2), "1 are missing and 0 came again"),
        (receipts(0, 1, 2, 2, 3), "0 are missing and 1 came again"),
        (receipts(0, 2, 1, 3), "out of order"),
        ([*receipts(0, 1, 2), Receipt(3, 0.0, 1.0, 7, 0)], "record 3 reached b with other bytes"),
    ],
)
def test_a_wrong_output_fails_the_experiment(got, complaint):
    assert check("b", receipts(0, 1, 2, 3), LOAD, 3) == receipts(1, 2, 3)
    with pytest.raises(FlowError, match=complaint):
        check("b", got, LOAD, 3)


@pytest.mark.parametrize(("lags", "kept"), [([5], 0), ([90, 5], 1), ([90, 40, 70], 1)])
def test_a_trial_is_repeated_while_the_emulator_lags(lags, kept, tmp_path):
    lab, attempts = Lab(tmp_path, backend="local"), iter(enumerate(lags))

    def measure(lab):
        attempt, lag = next(attempts)
        lab.latest_report = {"emulator": {"worst_lag_ms": lag, "missed": 0}}
        return {"attempt": attempt}

    assert lab.trial(measure) == {"attempt": kept, "worst_lag_ms": lags[kept], "missed": 0}
    assert next(attempts, None) is None


def test_an_unknown_name_and_a_directory_in_use_are_refused(tmp_path):
    (tmp_path / "earlier.json").write_text("{}")
    unknown, in_use = command("speed", cwd=tmp_path), command("latency", "--out", ".", cwd=tmp_path)
    assert unknown.returncode == 2 and "sync-traffic" in unknown.stderr
    assert in_use.returncode == 2 and "is not empty" in in_use.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["earlier.json"]


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_the_manual_has_a_full_result_that_can_be_plotted(name, tmp_path):
    result = json.loads((RESULTS / f"{name}.json").read_text())
    assert result["experiment"] == name and not result["quick"]
    experiments.plot(result, tmp_path / "plot.svg")
    assert "<text" in (tmp_path / "plot.svg").read_text()
