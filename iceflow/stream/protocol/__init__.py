"""What producers and consumers share: the namespace, the messages of a stream, and a process's view of its run.

`docs/protocol.md` specifies the wire format, in which a manifest is called a window and an acknowledgement a report.
"""
