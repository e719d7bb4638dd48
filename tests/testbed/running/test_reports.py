"""Joining the nodes' reports."""

from iceflow.testbed.running.reports import merge_reports


def report(done, heard, *rows, retired=()):
    def listed(rows):
        return [{"instance": number, "node": node, "records_in": count} for number, node, count in rows]

    nodes = {node: {"alive": node in heard} for node in "ab"}
    actors = {"count": {"instances": listed(rows), "retired": listed(retired)}}
    return {"done": done, "nodes": nodes, "actors": actors, "problems": []}


def test_the_best_informed_node_lists_the_instances_and_each_counts_its_own():
    before_the_change = report(False, "a", (1, "a", 10), (3, "a", 5))
    at_the_end = report(True, "b", (1, "a", 0), (2, "b", 20), retired=[(3, "a", 0)])
    merged = merge_reports({"a": before_the_change, "b": at_the_end})
    assert merged == report(True, "ab", (1, "a", 10), (2, "b", 20), retired=[(3, "a", 5)])


def test_each_node_speaks_for_its_own_problems():
    skipped, gone = {"kind": "skipped", "node": "a"}, {"kind": "disconnected", "node": "a"}
    left_first = report(False, "a") | {"problems": [skipped]}
    left_last = report(True, "b") | {"problems": [gone]}
    assert merge_reports({"a": left_first, "b": left_last})["problems"] == [skipped]
    assert merge_reports({"b": left_last})["problems"] == [gone]
