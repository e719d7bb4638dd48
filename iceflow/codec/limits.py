"""The stated limits on records. Past one, the sender gets a RecordError and the receiver a Malformed that names it."""

MAX_BATCH_BYTES = 512 * 2**20  # one record or one batch, encoded and not compressed
MAX_NESTING = 500  # containers within containers; msgpack's own stack refuses somewhere between here and 1,024
MAX_KEY_NESTING = 32  # tuples within tuples in a key
MAX_FRACTION_BITS = 2**18  # of a numerator or a denominator; reducing a fraction takes quadratic time
MAX_DECIMAL_KEY_DIGITS = 10_000  # of a Decimal key that is written out without an exponent
