"""The actors behind the steps that match two TSets of pairs by key.

- `by_tag`: `join`, within one tag.
- `interval`: `join(within=...)`, across epochs. It keeps each key's values in a `timeline`.
- `unlimited`: `join(within=math.inf)`, which needs no event times.
- `latest`: `join_asof` and `lookup`, which match a record with the latest value of its key.
- `sides` and `portions`: what they have in common.

A *scope* is a tag's dimensions without its time. The joins across epochs keep different scopes apart.
"""
