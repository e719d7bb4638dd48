"""An admin's signed requests: to rescale an actor, to drain or replace a node, to stop the run, or for a snapshot.

A request travels in the parameters of an Interest, and the reply is the Data packet that answers it. The admin polls:

1. The first request carries no plan version, and only fetches the current one.
2. The next request carries that version. The coordinator acts on it only if the plan still has that version, so a
   replayed request has no effect.
3. Once the request has been granted, the admin polls without a version until the change has been carried out.
4. A drain, a stop or a snapshot may have been called off, as when a node was lost. The admin then begins again.

While the coordinator is silent, the admin also asks the other nodes. That makes the voters choose a new coordinator.
The reason for a refusal may quote an actor's error, so it is encrypted for the admin.

    asking      the messages, and the admin's side
    answering   a node's side
    replacing   carrying out `iceflow replace`
"""
