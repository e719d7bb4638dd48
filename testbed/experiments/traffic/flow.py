"""The flow that carries a workload from the actor `source` to its consumers, which print a receipt for each record."""

import json
import os
import time
from functools import partial
from pathlib import Path

import iceflow as ice
from iceflow.testbed.experiments.traffic.workload import Workload, WorkloadRecord, receipt


def build(
    load: str, gate: str, consumers: str, prefetch: bool = True, work_seconds: float = 0.0, most_workers: int = 1
) -> ice.Flow:
    """With `work_seconds`, each record first waits that long in the actor `work`, which may scale out."""
    flow = ice.Flow("experiment")
    offered = ice.io.Items(Workload(*json.loads(load)).records(Path(gate)))
    records = flow.source(offered, name="source", prefetch=prefetch)
    if work_seconds:
        worked = records.map(partial(_work, work_seconds), name="work", instances={"min": 1, "max": most_workers})
    for name in consumers.split(","):
        if work_seconds:
            receipts = worked.map(lambda passed: receipt(*passed), name=name, instances=1)
        else:
            receipts = records.map(receipt, name=name)
        receipts.sink(ice.io.Lines("-"))
    return flow


def _work(seconds: float, record: WorkloadRecord) -> tuple[WorkloadRecord, int]:
    time.sleep(seconds)
    return record, os.getpid()
