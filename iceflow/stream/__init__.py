"""Layer 1: named streams of objects, windows and reports. `Publisher` and `Subscriber` use them without a graph."""

from iceflow.stream.observer import Batch
from iceflow.stream.publisher import Publisher
from iceflow.stream.subscriber import Subscriber

__all__ = ["Batch", "Publisher", "Subscriber"]
