"""Making a user's script behave in a worker process as it would have in its own.

A flow's functions may use anything that the script made before the run: open files, locks, pools, random number
generators and exit handlers. `heap.py` finds those objects, `inheritance.py` repairs them in a fork, `shipping.py`
copies them to a new interpreter, and `exiting.py` ends a worker as Python ends a script. The other modules each handle
one kind of object. Much of this has no public interface in Python, so it uses internals of the standard library.
"""
