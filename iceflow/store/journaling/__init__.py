"""What `journaled` puts in front of its database: the journals, their index in memory, and the count of commits."""
