"""An actor's durable state.

`actor_state.State` is what an actor sees. It hands out the sets, lists and dicts of `containers`, which track their own
changes. `table` groups containers and `log` stores each group, unless `small_tables` stores many together. `sharing`
catches changes that a container cannot see, `disk` holds rows that stay out of memory, `disk_list` keeps a list of
entries there, and `moves` hands keys to another instance in a rescale.
"""
