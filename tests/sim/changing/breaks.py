"""Ways to break the protocols that change a flow, each of which a test must notice. They take a `MonkeyPatch`."""

from random import Random
from unittest.mock import ANY

from msgspec.structs import replace

from iceflow.cluster.coordination.stopping import Stopper
from iceflow.runtime.instance import Instance
from iceflow.stream.protocol.names import RunNames, draw_run
from iceflow.testing import VirtualClock


def pin_without_holding_releases(patch):
    patch.setattr(Instance, "hold_releases", lambda instance, holds: None)


def serve_a_snapshot_before_its_commits_are_released(patch):
    patch.setattr(Instance, "when_released", lambda instance, callback: callback())


def stop_after_one_survey(patch):
    on_statuses = Stopper._on_statuses

    def trusting_the_first(stopper, statuses):
        stopper._last_seen = ANY
        on_statuses(stopper, statuses)

    patch.setattr(Stopper, "_on_statuses", trusting_the_first)


def name_logs_without_the_edition(patch):
    manifests, progress = RunNames.manifests, RunNames.progress
    patch.setattr(RunNames, "manifests", lambda names, *ends: manifests(replace(names, edition=0), *ends))
    patch.setattr(RunNames, "progress", lambda names, producer: progress(replace(names, edition=0), producer))


def restore_with_the_same_run_id(patch):
    run = draw_run(VirtualClock().wall(), Random(0))
    for module in ("iceflow.cluster.membership.hello", "tests.sim.world"):
        patch.setattr(f"{module}.draw_run", lambda wall, random: run)
