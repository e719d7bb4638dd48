"""What only the coordinator does: it places instances and their backups, and serves an admin's requests."""
