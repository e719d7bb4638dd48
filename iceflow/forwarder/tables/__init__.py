"""The forwarder's tables: the routes (RIB and FIB), the pending Interest table (PIT) and the cache (content store)."""
