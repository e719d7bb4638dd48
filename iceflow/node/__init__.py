"""A node: the process that hosts the instances that a run's plan grants it.

    node            the node itself, which uses no sockets, files or real time, so that the simulator can run it
    daemon          the real process around a node
    leaving         when a daemon leaves a run that has ended
    forwarding      the forwarder inside a daemon with `--listen` or `--peer`
    hosting/        running, backing up and erasing instances as the plan demands
    checks          running users' `check()` methods, and refusing to resume when the input has changed
    host_problems   warnings about the forwarder, the disk and the key
    waiting         logging what a node is waiting for
    live_page       the reports behind `--http`
    allocator       tuning the C library's heap for large buffers

Internal: it may change in any release.
"""
