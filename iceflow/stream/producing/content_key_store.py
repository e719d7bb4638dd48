"""A producer's content keys. Each is committed with the first object that it encrypts, and moves with the store."""

from collections.abc import Collection, Iterable

from iceflow.model.graph import InstanceId
from iceflow.net.fetching.content_keys import ContentKey, serve_keys
from iceflow.store import Store
from iceflow.stream.producing.layout import CONTENT_KEYS
from iceflow.stream.producing.object_server import Rows
from iceflow.stream.protocol.run_network import RunNetwork


class ContentKeyStore:
    """Hands out the keys that have been committed."""

    def __init__(self, network: RunNetwork, producer: InstanceId, store: Store, rows: Rows) -> None:
        self._rows = rows
        self._secrets = {row.removeprefix(CONTENT_KEYS): secret for row, secret in store.scan(CONTENT_KEYS)}
        self.close = serve_keys(network.endpoint, network.trust, network.names.instance(producer), self._secrets.get)

    def add(self, keys: Iterable[ContentKey]) -> None:
        self._secrets.update(keys)

    def keep_only(self, key_ids: Collection[bytes | None]) -> None:
        for key_id in [key_id for key_id in self._secrets if key_id not in key_ids]:
            del self._secrets[key_id]
            self._rows.discard(CONTENT_KEYS + key_id)
