"""What a series of reports shows: the rates between two reports, the bottleneck, and a short history."""
