"""Going on when a node is lost. Who seems to be up affects only when that happens, and never the results.

liveness     which nodes answer
candidacy    a voter that asks to be the coordinator
takeover     the plan in which backups take over
watch        the coordinator's automatic takeovers
evidence     what the neighbours of an instance without a backup know of it
rebuilding   the plan in which such an instance begins again, and what that loses
stores       the stores of such an instance and of its consumers
"""
