"""The number of key groups, and the limit that follows from it. The codec needs it, so this module imports nothing."""

KEY_GROUPS = 256  # keys are hashed into this many groups, which are divided among an actor's instances
MAX_INSTANCES = KEY_GROUPS
