"""The traffic that most experiments use: a workload of numbered records, sent by IceFlow or over TCP, and checked."""
