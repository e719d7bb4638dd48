"""Snapshots: a copy of all the stores of a run that is under way, from which a new run can begin.

A snapshot needs no barriers. Each node holds back its releases, and pins its stores. When all have, they go on. No
pinned store can then hold anything that a producer released after its own pin, and no producer has deleted what a
pinned consumer lacks. So the copies are what a kill of all nodes could have left, and they resume as after one.

    description   what a snapshot says about its run, and how a node begins from that
    serving       a node's side: holding, pinning and serving
    taking        the admin's side
    directory     a snapshot on disk
"""
