"""Keeps a running process in step with its key directory."""

import logging
from contextlib import suppress
from pathlib import Path

from iceflow.model.errors import ConfigError
from iceflow.net.clock import Alarm
from iceflow.net.security.certificate import show_time
from iceflow.net.security.key_files import holds_certificate, read_revocations, write_revocations
from iceflow.net.security.keys import load_keys
from iceflow.net.security.trust import KeyedTrust
from iceflow.net.transport.endpoint import Endpoint

log = logging.getLogger("iceflow")

_POLL_SECONDS = 1.0
_FAILURES_BEFORE_WARNING = 3  # until then, the files may be in the middle of being copied


class KeyDirectoryWatcher:
    """Switches to a renewed key when one appears in the directory, and loads and saves revocations there.

    It stops when the endpoint is closed.
    """

    def __init__(self, endpoint: Endpoint, trust: KeyedTrust, directory: Path) -> None:
        self._endpoint = endpoint
        self._trust = trust
        self._directory = directory
        self._failures = 0
        self._alarm = Alarm(endpoint.clock, self._poll)
        trust.revoked.add(read_revocations(directory))
        trust.revoked.watchers.append(self._save_revocations)
        self._poll()

    def _save_revocations(self) -> None:
        with suppress(OSError):  # the directory may be read-only; a node also keeps them in its state
            write_revocations(self._directory, self._trust.revoked.statements())

    def _poll(self) -> None:
        if self._endpoint.closed:
            return
        self._alarm.within(_POLL_SECONDS)
        try:
            if not holds_certificate(self._directory, self._trust.keys.own):
                self._trust.renew(keys := load_keys(self._directory))
                log.info("took up the renewed key, which is valid until %s", show_time(keys.own.not_after))
        except ConfigError as error:
            self._failures += 1
            if self._failures == _FAILURES_BEFORE_WARNING:
                log.warning("keeping the present key, as the one in %s cannot be used: %s", self._directory, error)
        else:
            self._failures = 0
