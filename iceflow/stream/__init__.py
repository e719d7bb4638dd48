"""Layer 1: named streams of objects, windows and reports. `Publisher` and `Subscriber` use them without a graph.

Only the names in `__all__` are public. The modules are internal.
"""

from iceflow.stream.consuming.observer import Batch
from iceflow.stream.pubsub.publisher import Publisher
from iceflow.stream.pubsub.subscriber import Subscriber

__all__ = ["Batch", "Publisher", "Subscriber"]
