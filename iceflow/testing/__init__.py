"""Testing a flow in the test's own process, on virtual time.

`Simulation` runs the production node with its threads, sockets and disk replaced. `ListSource` and `ListSink` feed a
flow and collect its results, and `VirtualClock` is the time that it runs on.

Only the names in `__all__` are public. The modules are internal.
"""

from iceflow.testing.clock import VirtualClock
from iceflow.testing.lists import ListSink, ListSource
from iceflow.testing.simulation import Simulation

__all__ = ["ListSink", "ListSource", "Simulation", "VirtualClock"]
