"""Runs one application on a `Network`: places its instances, injects faults, and gathers its output and reports."""
