"""Which node should get which instance. Plain functions: only the founder's grants make it so."""

from collections import Counter
from collections.abc import Mapping, Sequence

from iceflow.cluster.flowgraph.document import Offer
from iceflow.model.graph import Graph, InstanceId


def first_source(graph: Graph) -> InstanceId:
    return InstanceId(next(iter(graph.actors)), 1)


def may_found(graph: Graph, offer: Offer, reserved: Mapping[InstanceId, str]) -> bool:
    """Whether a node with this offer is to host the first source."""
    if offer.listed is not None:
        return first_source(graph) in offer.listed
    return not offer.spare and first_source(graph) not in reserved


def spread(graph: Graph, nodes: Sequence[str], placed: Mapping[InstanceId, str]) -> dict[InstanceId, str]:
    """A node for every instance: as even as may be, with sources and sinks on the first and direct links within one."""
    places = dict(placed)
    for spec in graph.actors.values():
        edges = graph.edges_into(spec.name).values()
        beside = next((e.source for e in edges if e.link == "direct" and not e.feedback and spec.instances > 1), None)
        for instance in spec.ids:
            if instance in places:
                continue
            partner = places.get(InstanceId(beside or "", instance.number))
            if partner is not None and partner in nodes:
                places[instance] = partner
            elif spec.instances == 1 and not (spec.inputs and spec.public):
                places[instance] = nodes[0]
            else:
                load = Counter(places.values())
                siblings = Counter(places.get(other) for other in spec.ids)
                places[instance] = min(nodes, key=lambda n: (siblings[n], load[n] if spec.instances == 1 else 0))
    return places


def plan(
    graph: Graph,
    offers: Mapping[str, Offer],
    granted: Mapping[InstanceId, str],
    reserved: Mapping[InstanceId, str],
    *,
    settled: bool,
) -> dict[InstanceId, str]:
    """The grants that can be made now. `offers` starts with the founder's; `reserved` is the config's `nodes:`.

    A listed instance goes to the first node that lists it, and an unnamed step goes with its input. The rest wait
    until no node has joined for a while, and then go to the nodes without a list or else to the spares; but what
    the config reserves for a node that has not come yet stays for it.
    """
    places = dict(granted)
    for node, offer in offers.items():
        for instance in offer.listed or ():
            places.setdefault(instance, node)
    awaited = {instance for instance, node in reserved.items() if node not in offers and instance not in places}
    for spec in graph.actors.values():
        for instance in spec.ids if spec.follows else ():
            leaders = graph.actors[spec.follows or ""].ids
            leader = leaders[(instance.number - 1) % len(leaders)]
            if leader in awaited:
                awaited.add(instance)
            elif leader in places and instance not in awaited and spec.instances <= len(leaders):
                places.setdefault(instance, places[leader])
    takers = [node for node, offer in offers.items() if offer.listed is None and not offer.spare]
    takers = takers or [node for node, offer in offers.items() if offer.spare]
    if settled and takers:
        places = {i: node for i, node in spread(graph, takers, places).items() if i in places or i not in awaited}
    known = set(graph.ids)
    return {instance: node for instance, node in places.items() if instance not in granted and instance in known}
