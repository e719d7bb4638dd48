"""The read-only HTTP server of `--http`, with the live page, the Prometheus metrics and the health check."""
