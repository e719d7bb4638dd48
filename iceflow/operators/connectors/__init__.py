"""The actors that drive a `Source` or a `Sink`, and those that carry results from one local run to the next."""
