"""The errors that users see. Each message names the place, the cause and, where there is one, the remedy."""


class IceFlowError(Exception):
    """The base of every error that IceFlow raises on purpose."""


class ConfigError(IceFlowError):
    """Bad usage or configuration, found before anything ran. The command line exits with 2."""


class GraphError(ConfigError):
    """A flow that cannot run as it was wired."""


class FlowError(IceFlowError):
    """A run failed. Where user code raised, that exception is the cause. The command line exits with 1."""


class RecordError(IceFlowError):
    """A record, key or tag of a type that cannot be sent, or beyond a stated limit."""


class InputError(IceFlowError):
    """A source or sink met something that it cannot read or write."""


class StoreError(IceFlowError):
    """A state directory cannot be used: full, damaged, locked or too new."""


class Malformed(ValueError):
    """Bytes from the network that do not parse. Routine: count them and carry on."""
