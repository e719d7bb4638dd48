"""Sources and sinks.

Only the names in `__all__` are public. The modules are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from iceflow.engine.connectors import Sink, Source

if TYPE_CHECKING:
    from iceflow.io.csv import Csv
    from iceflow.io.items import Items
    from iceflow.io.jsonl import Jsonl
    from iceflow.io.lines import Lines
    from iceflow.io.mqtt import Mqtt
    from iceflow.io.ndn import Ndn
else:

    def __getattr__(name: str) -> Any:
        """Each connector is loaded when it is first used, from the module of its name."""
        if name not in __all__:
            raise AttributeError(f"module 'iceflow.io' has no attribute {name!r}")
        return getattr(import_module(f"iceflow.io.{name.lower()}"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = ["Csv", "Items", "Jsonl", "Lines", "Mqtt", "Ndn", "Sink", "Source"]
