"""The flow that carries a workload from the actor `source` to its consumers, which print a receipt for each record."""

import json
import os
import time
from functools import partial
from pathlib import Path

import iceflow as ice
from iceflow.testbed.experiments.traffic.workload import Workload, WorkloadRecord, receipt


def build(
    load: str,
    gate: str,
    consumers: str,
    prefetch: bool = True,
    work_seconds: float = 0.0,
    most_workers: int = 1,
    keys: int = 0,
) -> ice.Flow:
    """With `work_seconds`, each record first waits that long in the actor `work`, which may scale out.

    With `keys`, that actor instead counts the records of so many keys, and fails if a count is ever wrong.
    """
    flow = ice.Flow("experiment")
    offered = ice.io.Items(Workload(*json.loads(load)).records(Path(gate)))
    records = flow.source(offered, name="source", prefetch=prefetch)
    if keys:
        keyed = records.map(lambda record: (record[0] % keys, record))
        worked = keyed.stateful(partial(_count, keys), 0, name="work", instances=1).map(lambda row: row[1])
    elif work_seconds:
        worked = records.map(partial(_work, work_seconds), name="work", instances={"min": 1, "max": most_workers})
    for name in consumers.split(","):
        if keys or work_seconds:
            receipts = worked.map(lambda passed: receipt(*passed), name=name, instances=1)
        else:
            receipts = records.map(receipt, name=name)
        receipts.sink(ice.io.Lines("-"))
    return flow


def _work(seconds: float, record: WorkloadRecord) -> tuple[WorkloadRecord, int]:
    time.sleep(seconds)
    return record, os.getpid()


def _count(keys: int, count: int, record: WorkloadRecord) -> tuple[int, list[tuple[WorkloadRecord, int]]]:
    if count != record[0] // keys:
        raise ValueError(f"record {record[0]} follows {record[0] // keys} of its key, but the state says {count}")
    return count + 1, [(record, os.getpid())]
