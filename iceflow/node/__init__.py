"""Processes: configuration, the daemon and the local runner."""
