"""Answers to the Interests that are addressed to the forwarder itself: commands, status queries and greetings."""
