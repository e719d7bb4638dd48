"""A node: the process that hosts the instances that a run's plan grants it.

    node            the node itself, which uses no sockets, files or real time, so that the simulator can run it
    daemon          the real process around a node
    hosting         starting, moving and erasing instances as the plan demands
    actor_checks    running users' `check()` methods without blocking the node
    input_check     refusing to resume when input that has been read has changed
    host_problems   warnings about the forwarder, the disk and the key
    waiting         logging what a node is waiting for
    live_page       the reports behind `--http`

Internal: it may change in any release.
"""
