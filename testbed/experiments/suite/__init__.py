"""The experiments, one to a module.

Each module has `measure(lab)`, which returns the `settings` and `rows` of the result, and `draw(result, figure)`.
"""
