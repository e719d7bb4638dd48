"""Calling an actor's callbacks, and the context through which they send records and ask for things."""
