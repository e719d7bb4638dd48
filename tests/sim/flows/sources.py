"""The kinds of outside system that simulated flows read from."""

from iceflow.runtime.actors.connectors import Source
from tests.sim.world import Listed


class Forgetful(Listed):
    """Like a queue, it cannot give again what has been acknowledged. Each of its turns waits for its commit."""

    def open(self, context, position):
        super().open(context, max(position or 0, self._feed.acknowledged.get(context.instance - 1, 0)))


class Replayable(Listed):
    """Like a file, it needs no acknowledgement, so it runs ahead of its commits. `acknowledged` counts what is read."""

    acknowledge = Source.acknowledge

    def position(self):
        super().acknowledge()
        return super().position()


class Tables(Listed):
    """Gives its dict rows as columns of this schema. Unless that is `declared`, steps learn it only as they run."""

    def __init__(self, rows, schema, *, declared=True, **options):
        super().__init__(schema.empty_table(), **options)
        self.records, self._is_declared = rows, declared

    def arrow_schema(self):
        return super().arrow_schema() if self._is_declared else None


SOURCES = [Forgetful, Replayable, Replayable]
