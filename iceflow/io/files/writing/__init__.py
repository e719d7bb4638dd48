"""The file sink, and how it writes exactly once: a restart removes what was written after the last commit."""
