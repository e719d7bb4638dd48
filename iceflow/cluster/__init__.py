"""How the nodes of one run work together: who takes part, who runs which instance, and how that changes.

Nodes share one replicated document, the flowgraph. A plan assigns every instance to a node, and a majority of a few
voters chooses each new plan. One of them, the coordinator, proposes them. None of that is on the data path, so records
keep flowing while those nodes are down.

    flowgraph/      the shared document, and how it is replicated
    plan/           the plan, how it is chosen, the first placement, and each node's view of the plan
    coordination/   what only the coordinator does: placing, rescaling, draining and stopping
    admin/          an admin's requests for such changes
    membership/     finding, joining and ending a run, and revoking a member's key
    backups/        copying an instance's commits to other nodes, which is also how it moves
    failover/       going on when a node is lost
    scaling/        automatic scaling
    upgrading/      changing the flow, and keeping its state
    snapshots/      copying all the stores of a run, and beginning a new run from the copies
    transfer/       sending one store over the network
    settings/       live settings
    inspection/     reading one key's state, for `iceflow get`
    inquiries       signed and encrypted questions to nodes
    access          what a process needs to put questions to a run's nodes
    status          asking nodes how they are, and combining their answers
    console         the client behind `iceflow status`, `tap`, `scale`, `drain`, `replace` and `revoke`
    operating       the same for `iceflow stop` and `snapshot`

Internal: it may change in any release.
"""
