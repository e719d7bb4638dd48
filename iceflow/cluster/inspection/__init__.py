"""`iceflow get`: finding the committed state of one key of a running step.

messages    the inquiry's question and answer
answering   a node's side, which reads the instances that it hosts
asking      the asker's side, which decides whom to ask, and what their answers prove
"""
