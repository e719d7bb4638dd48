"""The bundled sources and sinks, and the base classes for writing others.

`files` has `Lines`, `Jsonl`, `Csv` and `Parquet`, `mqtt` has `Mqtt`, and `items`, with `table_items`, and `ndn` have
one source each. Only the names in `__all__` are public. The modules are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from iceflow.runtime.actors.connectors import Sink, Source

_MODULES = {
    "Csv": "files.csv.connector",
    "Items": "items",
    "Jsonl": "files.jsonl",
    "Lines": "files.lines",
    "Mqtt": "mqtt.connector",
    "Ndn": "ndn",
    "Parquet": "files.parquet.connector",
}

if TYPE_CHECKING:
    from iceflow.io.files.csv.connector import Csv
    from iceflow.io.files.jsonl import Jsonl
    from iceflow.io.files.lines import Lines
    from iceflow.io.files.parquet.connector import Parquet
    from iceflow.io.items import Items
    from iceflow.io.mqtt.connector import Mqtt
    from iceflow.io.ndn import Ndn
else:

    def __getattr__(name: str) -> Any:
        """Import a connector when it is first used, so that a flow loads only the ones that it needs."""
        if name not in __all__:
            raise AttributeError(f"module 'iceflow.io' has no attribute {name!r}")
        return getattr(import_module(f"iceflow.io.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = ["Csv", "Items", "Jsonl", "Lines", "Mqtt", "Ndn", "Parquet", "Sink", "Source"]
