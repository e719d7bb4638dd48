"""Values that users give to a flow as text: its parameters, and its live settings."""
