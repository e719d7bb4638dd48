"""Turning records into bytes and back, and the rules for keys and copies.

`records` encodes values, with the help of `types`. `payload` compresses the result, and `batch` has the unit in which
records move; `mixed` joins the small ones of many tags. `keys` hashes and compares keys. `copying` keeps steps from
changing each other's records, `digests` detects changed values, `plain_values` converts records for text formats,
`sizes` estimates their memory, and `messages` encodes the engine's own messages.
"""
