"""A daemon that comes back after an admin has given it up."""

from tests.failover.fleet import NOW_A_SPARE, Fleet


def test_a_sink_without_a_backup_leaves_the_file_of_its_successor_alone(tmp_path, uri):
    with Fleet(tmp_path, uri) as fleet:
        fleet.start_all({"a": "numbers,draw,witness,add", "b": "write", "spare": None})
        fleet.shows(bool)
        fleet.crash("b")
        fleet.replace("b", "--accept-loss").exits(0)
        fleet.outputs.grow()
        before = (tmp_path / "out").read_bytes()
        fleet.start("b", "write").says(NOW_A_SPARE)
        fleet.outputs.grow()
        fleet.finish()
    assert (tmp_path / "out").read_bytes().startswith(before)
