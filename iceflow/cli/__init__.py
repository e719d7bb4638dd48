"""The `iceflow` and `iceflow-node` command lines, built with click.

Internal: it may change in any release.
"""
