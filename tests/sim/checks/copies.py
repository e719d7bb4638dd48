"""When a commit of an instance with backups counts as made, for all the other checks.

It counts when its owner takes it to be safe, and every copy that the latest plan could promote must then have it. Until
then a takeover may lose it, and the next owner may make another commit of the same number.
"""

from collections import defaultdict
from typing import NamedTuple

from iceflow.cluster.backups.recording import last_recorded
from tests.sim.process import Violation, copy_of


class _Uncounted(NamedTuple):
    number: int
    count: object  # a function of no arguments


def number_of(batch):
    """Return the number of a commit that is recorded for backups, or else 0."""
    numbers = [int.from_bytes(key[1:]) for _, key, value in batch.changes if value and key.startswith(b"R")]
    return max(numbers, default=0)


class CopyChecker:
    """`machines` has every machine that there has ever been."""

    def __init__(self, machines):
        self._machines = machines
        self._uncounted = defaultdict(list)
        self._generations = {}  # the latest in which each instance has been opened, with its edition before it

    def on_open(self, instance, generation):
        self._generations[instance] = max(generation, self._generations.get(instance, generation))

    def is_outdated(self, instance, generation):
        return generation < self._generations.get(instance, generation)

    def on_durable(self, instance, generation, disk, batch, count):
        """Take an owner's commit that has just reached its `disk`. Call `count` with the disk as it is now, in time."""
        if self.is_outdated(instance, generation):
            return
        number, uncounted = number_of(batch), self._uncounted[instance]
        if number:
            copy = copy_of(disk)
            uncounted[:] = [*(one for one in uncounted if one.number < number), _Uncounted(number, lambda: count(copy))]
            return
        if uncounted:
            self._count(instance, last_recorded(disk))
            uncounted.clear()
        count(disk)

    def on_safe(self, instance, number):
        if not any(one.number <= number for one in self._uncounted[instance]):
            return
        plans = [machine.node.membership.plan for machine in self._machines if machine.up and machine.node.membership]
        plan = max(plans, key=lambda one: one.version)
        owner = plan.owners[instance]
        stores = [owner.store_id, *(backup.store_id for backup in owner.backups if backup.is_current)]
        for machine in self._machines:
            if machine.store_id in stores and last_recorded(machine.disks[instance]) < number:
                raise Violation(f"released before it was copied: {machine.name} lacks commit {number} of {instance}")
        self._count(instance, number)

    def _count(self, instance, number):
        uncounted = self._uncounted[instance]
        while uncounted and uncounted[0].number <= number:
            uncounted.pop(0).count()
