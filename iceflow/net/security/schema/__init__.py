"""The trust schema, which says which key may sign which name.

schema.lvs has the rules, in NDN's Light VerSec language. `python -m iceflow.net.schema_compiler` compiles them
into schema.json, and `checker` applies that table.
"""
