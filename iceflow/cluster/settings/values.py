"""The values of one node's settings: those that it has stored, and those that the flow's code sees."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.codec.plain_values import as_json_value
from iceflow.model.errors import ConfigError, nearest
from iceflow.model.parameters.settings import StoredSetting, masked, type_name, value_from_text
from iceflow.store import Store

log = logging.getLogger("iceflow")

ExportedSettings: TypeAlias = dict[str, tuple[str, str]]  # by name: the value's text and its type's name

_LARGEST_INTEGER = 2**63 - 1  # that a status can hold


def export_settings(identities: Iterable[NodeIdentity]) -> ExportedSettings:
    """Return the latest value that any of these nodes has for each setting that has been set. Secrets are included."""
    stored = sorted(item for identity in identities for item in identity.settings.items())
    return {name: (value.text, value.type_name) for name, value in stored}


def seed_settings(identity: NodeIdentity, exported: ExportedSettings) -> None:
    """Give a node of a new run its first values. The caller commits `identity`, before the node is started.

    A node that joins by hello takes the values from the member that answers it. An enrolled node must be seeded itself.
    """
    identity.settings = {name: StoredSetting(0, *value) for name, value in exported.items()}


class NodeSettings:
    """Keeps `in_force`, which the flow's code reads, in step with the values in the node's `identity`.

    `defaults` has the settings that this node's code declares.
    """

    def __init__(self, defaults: Mapping[str, Any], identity: NodeIdentity, in_force: dict[str, Any]) -> None:
        self.defaults = defaults
        self._identity = identity
        self._in_force = in_force
        self._applied: dict[str, StoredSetting] = {}  # whether they were used or ignored
        self._versions = dict.fromkeys(defaults, 0)  # of the values in force
        in_force.clear()
        in_force.update(defaults)
        self.apply()

    @property
    def version(self) -> int:
        return max((value.version for value in self._identity.settings.values()), default=0)

    @property
    def assignments(self) -> set[bytes]:
        """The signed assignments from which the stored values have come."""
        return {value.assignment for value in self._identity.settings.values() if value.assignment}

    def type_names(self, texts: Mapping[str, str]) -> dict[str, str]:
        """Return the type of each setting. Raise `ConfigError` if one is unknown, or cannot have that value."""
        for name, text in texts.items():
            self._convert(name, text)
        return {name: type_name(self.defaults[name]) for name in texts}

    def later_than_stored(self, values: Mapping[str, StoredSetting]) -> dict[str, StoredSetting]:
        stored = self._identity.settings
        return {name: value for name, value in values.items() if name not in stored or value > stored[name]}

    def overrule(self, texts: Mapping[str, str], store: Store) -> None:
        """Set values without an admin, which only the sole node of a run may do. Raise as `type_names` does."""
        version = self.version + 1
        kinds = self.type_names(texts)
        self._identity.settings |= {name: StoredSetting(version, texts[name], kind) for name, kind in kinds.items()}
        self._identity.commit(store)
        self.apply()

    def apply(self) -> None:
        """Put the identity's values in force, all at once. They must have been committed."""
        changes = {}
        for name, stored in self._identity.settings.items():
            if self._applied.get(name) == stored:
                continue
            self._applied[name] = stored
            try:
                changes[name], self._versions[name] = self._convert(name, stored.text, stored.type_name), stored.version
            except ConfigError as error:
                log.warning("ignoring the value that was set for %r: %s", name, error)
                if name in self.defaults:
                    changes[name], self._versions[name] = self.defaults[name], 0
        self._in_force.update(changes)
        for name in changes:
            log.info("setting %r is %r", name, self.shown(name))

    def uses(self, name: str) -> bool:
        """Whether a setting's stored value is in force, and not ignored."""
        return self._versions.get(name) == self._identity.settings[name].version

    def shown(self, name: str) -> Any:
        """Return the value in force as JSON data, with secrets masked."""
        return masked(name, _sendable(as_json_value(self._in_force[name])))

    def status(self) -> dict[str, dict[str, Any]]:
        return {name: {"value": self.shown(name), "version": self._versions[name]} for name in self.defaults}

    def _convert(self, name: str, text: str, type_when_set: str | None = None) -> Any:
        if name not in self.defaults:
            hint = nearest(name, self.defaults) if self.defaults else "it declares none with `flow.setting`"
            raise ConfigError(f"the flow has no setting {name!r}; {hint}")
        default = self.defaults[name]
        if type_when_set not in (None, type_name(default)):
            raise ConfigError(f"its type was {type_when_set}, and is now {type_name(default)}; set it again")
        return value_from_text(name, text, default)


def _sendable(value: Any) -> Any:
    if isinstance(value, list):
        return [_sendable(item) for item in value]
    return str(value) if isinstance(value, int) and abs(value) > _LARGEST_INTEGER else value
