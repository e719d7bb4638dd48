"""The base classes of actors, sources and sinks, and the compiled program that is made of them."""
