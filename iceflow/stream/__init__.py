"""Layer 1: named streams of objects, windows and reports."""
