"""A step's function that goes wrong is told how, and shown none of the engine's frames."""

import pytest

import iceflow as ice


def failure(step, records=(("a", 1),)):
    flow = ice.Flow("mistake")
    step(flow.source(ice.testing.ListSource(records))).sink(ice.testing.ListSink(), name="out")
    with pytest.raises(ice.FlowError) as caught:
        ice.testing.Simulation(flow).finish()
    return caught.value


@pytest.mark.parametrize("kind", ["flat_map", "map_batch"])
def test_a_function_that_should_give_several_records_gives_none(kind):
    error = failure(lambda tset: getattr(tset, kind)(lambda _: None))
    assert str(error).endswith(f"the function of {kind} must return a list or another iterable, not None")


@pytest.mark.parametrize("outputs", [7, "hi", b"hi", {"total": 1}])
def test_one_output_of_stateful_is_not_taken_apart(outputs):
    assert "with the outputs in a list" in str(failure(lambda tset: tset.stateful(lambda state, _: (state, outputs))))


def test_a_stop_iteration_is_the_users_own_error():
    error = failure(lambda tset: tset.map(lambda _: next(iter([]))))
    assert type(error.__cause__) is StopIteration
    assert __file__ in str(error) and "fusion.py" not in str(error)


def test_a_record_that_cannot_be_sent_needs_no_traceback():
    error = failure(lambda tset: tset.map(lambda _: object()))
    assert "type object" in str(error) and "Traceback" not in str(error)
