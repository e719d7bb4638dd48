"""Windows.

- `shapes`: the kinds that users choose from, and their arithmetic. `zones` has that of a time zone's wall clock.
- `actors`: the actors behind time windows. They keep `open_windows`, and each key's `last_results`.
- `counting`: the actor behind `Count`.
- `early`: the running values of open windows.
- `functions`: how values become a result, and the fused steps before and after a window.
"""
