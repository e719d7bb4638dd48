"""Streams between programs that share no graph: `Publisher`, `Subscriber`, and how local runs find each other."""
