"""The producer's side of its streams.

`Writer` turns records into objects and manifests for a commit. Once that commit is stored, `Outlet` serves them
through one `ProducerLog` for each consumer and one `ObjectServer`. `Backlog` and `Pace` decide what is kept and
when the producer should pause; they take the time as an argument and do no I/O.
"""
