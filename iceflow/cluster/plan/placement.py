"""Pure functions that choose a node for each instance. A choice takes effect when the coordinator puts it in a plan.

`reserved` is always the `nodes:` section of the config, as a map from instance to node.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from iceflow.cluster.flowgraph.document import Offer
from iceflow.model.graph import Graph, InstanceId


def first_source(graph: Graph) -> InstanceId:
    return InstanceId(next(iter(graph.actors)), 1)


def may_create_run(graph: Graph, offer: Offer, reserved: Mapping[InstanceId, str]) -> bool:
    """A node may create the run, and become its first coordinator, if it is willing to host the first source."""
    if offer.listed is not None:
        return first_source(graph) in offer.listed
    return not offer.spare and first_source(graph) not in reserved


def spread(graph: Graph, nodes: Sequence[str], placed: Mapping[InstanceId, str]) -> dict[InstanceId, str]:
    """Complete `placed` with one of `nodes` for every other instance, as evenly as possible.

    The two ends of a direct link share a node. A source or sink with a single instance goes to the first node.
    """
    places = dict(placed)
    for spec in graph.actors.values():
        edges = graph.edges_into(spec.name).values()
        upstream = next((e.source for e in edges if e.link == "direct" and not e.feedback and spec.instances > 1), "")
        for instance in spec.ids:
            if instance in places:
                continue
            if (partner := InstanceId(upstream, instance.number)) in places and places[partner] in nodes:
                places[instance] = places[partner]
            elif spec.instances == 1 and not (spec.inputs and spec.observable):
                places[instance] = nodes[0]
            else:
                load = Counter(places.values())
                siblings = Counter(places.get(other) for other in spec.ids)
                places[instance] = min(nodes, key=lambda n: (siblings[n], load[n] if spec.instances == 1 else 0))
    return places


def new_grants(
    graph: Graph,
    offers: Mapping[str, Offer],
    granted: Mapping[InstanceId, str],
    reserved: Mapping[InstanceId, str],
    *,
    joining_is_over: bool,
) -> dict[InstanceId, str]:
    """Return a node for each instance that can be granted now. The first of `offers` is the coordinator's.

    A listed instance goes to the first node that lists it, and an unnamed step goes to the node of its input. The other
    instances wait until `joining_is_over`. They then go to the nodes without a list or, if there are none, to the
    spares. An instance that is reserved for a node that has not joined yet keeps waiting for that node.
    """
    places = dict(granted)
    for node, offer in offers.items():
        for instance in offer.listed or ():
            places.setdefault(instance, node)
    held_back = {instance for instance, node in reserved.items() if node not in offers and instance not in places}
    for spec in graph.actors.values():
        for instance in spec.ids if spec.follows else ():
            leaders = graph.actors[spec.follows or ""].ids
            leader = leaders[(instance.number - 1) % len(leaders)]
            if leader in held_back:
                held_back.add(instance)
            elif leader in places and instance not in held_back and spec.instances <= len(leaders):
                places.setdefault(instance, places[leader])
    takers = [node for node, offer in offers.items() if offer.listed is None and not offer.spare]
    takers = takers or [node for node, offer in offers.items() if offer.spare]
    if joining_is_over and takers:
        places = {i: node for i, node in spread(graph, takers, places).items() if i in places or i not in held_back}
    known = set(graph.ids)
    return {instance: node for instance, node in places.items() if instance not in granted and instance in known}
