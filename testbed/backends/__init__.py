"""The back ends, each of which makes hosts and runs their forwarders in its own way. All use the same link emulator.

Internal: it may change in any release.
"""
