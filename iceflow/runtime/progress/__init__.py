"""Knowing which times are complete: notifications, watermarks, and progress inside loops."""
