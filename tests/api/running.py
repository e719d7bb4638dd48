"""Running a flow on virtual time, for the records of some of its TSets."""

from iceflow.testing import ListSink, Simulation


def sinks_of(*tsets):
    sinks = [ListSink() for _ in tsets]
    for tset, sink in zip(tsets, sinks, strict=True):
        tset.sink(sink)
    return sinks


def results_of(*tsets):
    """The records of each TSet of a bounded flow, and last the report."""
    sinks = sinks_of(*tsets)
    with Simulation(tsets[0].flow) as run:
        report = run.finish()
    return *(sink.records for sink in sinks), report


def records_of(tset):
    return results_of(tset)[0]


def problems_in(report):
    return [(problem["kind"], problem["step"]) for problem in report["problems"]]
