"""`iceflow replace`: an admin gives up a daemon that is lost."""

from tests.failover.fleet import FAILOVER_SECONDS, Fleet
from tests.support.daemons import hosts
from tests.support.runs import total


def test_of_two_nodes_the_one_that_is_left_goes_on_exactly_when_an_admin_says_so(tmp_path, uri):
    with Fleet(tmp_path, uri, "--replicas", 2, "--failover", FAILOVER_SECONDS) as fleet:
        fleet.start_all({"a": "numbers,draw/1,add/1,write", "b": "draw/2,add/2,witness"})
        fleet.protected()
        assert "node 'a' is up" in fleet.replace("a").exits(1).log
        fleet.lose("a")
        assert "node a is replaced" in fleet.replace("a").exits(0).out
        fleet.outputs.grow()
        report = fleet.replaced("a")
        assert [(one["node"], one["is_automatic"], one["losses"]) for one in report["takeovers"]] == [("a", False, {})]
        assert {problem["kind"] for problem in report["problems"]} == {"under-replicated"}
        fleet.finish_exactly()


def test_with_one_copy_state_is_given_up_only_with_accept_loss(tmp_path, uri):
    with Fleet(tmp_path, uri) as fleet:
        fleet.start_all({"a": "numbers,draw,witness,add/1,write", "b": "add/2", "spare": None})
        fleet.shows(lambda report: all(row["records_out"] > 1000 for row in report["actors"]["add"]["instances"]))
        fleet.lose("b")
        refusal = fleet.replace("b").exits(1).log
        assert "--accept-loss" in refusal and "add/2: its state, made from at least" in refusal
        assert hosts(fleet.shows(bool))["add/2"] == "b"

        fleet.replace("b", "--accept-loss").exits(0)
        report = fleet.replaced("b")
        assert [(problem["kind"], problem["step"]) for problem in report["problems"]] == [("state-lost", "add")]
        fleet.finish()
    written, drawn = fleet.outputs.rows("out"), fleet.outputs.rows("drawn")
    assert sorted(number for _, (number, _) in drawn) == list(range(len(drawn)))
    assert set(range(len(drawn) - 1000, len(drawn))) <= {number for _, (number, *_) in written}
    firsts = [key for key, (_, _, count, _) in written if count == 1]
    assert len(set(firsts)) < len(firsts) <= 2 * len(set(firsts)), "the lost keys are counted from 1 again"


def test_with_one_copy_an_idle_step_without_state_is_rebuilt_exactly(tmp_path, uri):
    def is_idle(report):
        return len({total(report, step, "records_out") for step in ("numbers", "draw", "add")}) == 1

    with Fleet(tmp_path, uri) as fleet:
        fleet.start_all({"a": "numbers,witness,add,write", "b": "draw", "spare": None})
        (pause := tmp_path / "pause").touch()
        for _ in range(8):  # a node notes that it is idle only after a moment
            fleet.shows(is_idle)
        fleet.lose("b")
        fleet.replace("b").exits(0)
        pause.unlink()
        assert fleet.replaced("b")["problems"] == []
        fleet.finish_exactly()
