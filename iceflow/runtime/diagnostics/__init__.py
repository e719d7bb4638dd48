"""What an instance reports about itself: its figures, and whether it is stuck."""
