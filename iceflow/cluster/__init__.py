"""How the nodes of one run work together: who takes part, who runs which instance, and how that changes.

Nodes share one replicated document, the flowgraph. One node, the coordinator, signs a plan that assigns every instance
to a node. The coordinator is not on the data path, so records keep flowing while it is down.

    flowgraph/      the shared document, and how it is replicated
    plan/           the plan, the first placement, and each node's view of the plan
    coordination/   what only the coordinator does: placing, rescaling, draining and stopping
    membership/     finding, joining and ending a run, and revoking a member's key
    scaling/        automatic scaling
    upgrading/      changing the flow, and keeping its state
    snapshots/      copying all the stores of a run, and beginning a new run from the copies
    transfer/       sending one store over the network
    settings/       live settings
    inspection/     reading one key's state, for `iceflow get`
    inquiries       signed and encrypted questions to nodes
    access          what a process needs to put questions to a run's nodes
    moving          moving an instance's store to another node
    status, report  asking nodes how they are, and combining their answers
    console         the client behind `iceflow status`, `tap`, `scale`, `drain` and `revoke`
    operating       the same for `iceflow stop` and `snapshot`

Internal: it may change in any release.
"""
