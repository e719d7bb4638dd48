"""The limits and defaults that several layers share. The codec needs them, so this module imports nothing."""

KEY_GROUPS = 256  # keys are hashed into this many groups, which are divided among an actor's instances
MAX_INSTANCES = KEY_GROUPS

MAX_REPLICAS = 5  # the most copies of an instance's state, counting that of the node which runs it
DEFAULT_FAILOVER_SECONDS = 10.0  # how long a node may be silent before backups take over its instances
MIN_FAILOVER_SECONDS = 0.2
