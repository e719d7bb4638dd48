"""An actor that handles a turn's batches together, in `before_commit`."""

import iceflow as ice
from iceflow.runtime.actors.pooling import Pooling


class CountDown(Pooling):
    """Sends each number round again, less one, and gives the sum of all that it saw when the epoch's loop has ended."""

    outputs = ("again", "sums")

    def on_recv(self, port, records, tag):
        self.pool("numbers", records, tag)

    def on_pool(self, pool, tag):
        self.state.as_list("seen", tag=tag.after_rounds()).extend(pool["numbers"])
        self.send_by("again", [number - 1 for number in pool["numbers"] if number], tag)
        self.notify_at(tag.after_rounds())

    def on_notify(self, tag):
        self.send_by("sums", [(tag.epoch, sum(self.state.as_list("seen", tag=tag)))], tag)
        self.state.drop("seen", tag=tag)


def test_epochs_stay_apart_and_a_loop_ends_when_its_last_pool_sends_nothing():
    flow = ice.Flow("pooled")
    flow.actor(CountDown(), name="count")
    flow.connect(flow.source(ice.io.Items([3, 4, 12, 13]), epoch=lambda number: number // 10), "count")
    flow.connect("count.again", "count", feedback=True)
    assert sorted(flow.output("count.sums").collect()) == [(0, 6 + 10), (1, 78 + 91)]
