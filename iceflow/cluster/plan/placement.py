"""Pure functions that choose a node for each instance. A choice takes effect when the coordinator puts it in a plan.

`reserved` is always the `nodes:` section of the config, as a map from instance to node.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from iceflow.cluster.flowgraph.document import Offer
from iceflow.model.errors import ConfigError
from iceflow.model.graph import ActorSpec, Graph, InstanceId
from iceflow.model.labels import label_flags, missing, the_labels

JOINING_SECONDS = 1.0  # instances that no node lists are shared out when no node has joined for this long
SPARE_SECONDS = 3.0  # the same wait, if only spares would take them


def first_source(graph: Graph) -> InstanceId:
    return InstanceId(next(iter(graph.actors)), 1)


def may_create_run(graph: Graph, offer: Offer, reserved: Mapping[InstanceId, str]) -> bool:
    """A node may create the run, and become its first coordinator, if it is willing to host the first source.

    It need not have the labels for that, so that there is a run to say which labels are awaited.
    """
    if offer.listed is not None:
        return first_source(graph) in offer.listed
    return not offer.spare and first_source(graph) not in reserved


def check_offer(graph: Graph, offer: Offer) -> None:
    """Raise `ConfigError` if a node lists an instance for which it does not have the labels."""
    for instance in offer.listed or ():
        if lacking := missing(graph.actors[instance.actor].requires, offer.labels):
            raise ConfigError(
                f"this node is to host {instance}, which requires {the_labels(lacking)}; if the node has that, give "
                f"it {label_flags(lacking)}, and otherwise leave {instance.actor!r} out of its --actors or `nodes:`"
            )


def spread(
    graph: Graph,
    nodes: Sequence[str] | Callable[[ActorSpec], Sequence[str]],
    placed: Mapping[InstanceId, str],
) -> dict[InstanceId, str]:
    """Complete `placed` with one of `nodes` for every other instance, as evenly as possible.

    `nodes` may be a function that gives them for each actor. An actor for which it gives none is left out.

    The two ends of a direct link share a node. A source or sink with a single instance goes to the first node.
    """
    places = dict(placed)
    for spec in graph.actors.values():
        takers, edges = nodes(spec) if callable(nodes) else nodes, graph.edges_into(spec.name).values()
        upstream = next((e.source for e in edges if e.link == "direct" and not e.feedback and spec.instances > 1), "")
        for instance in spec.ids if takers else ():
            if instance in places:
                continue
            if (partner := InstanceId(upstream, instance.number)) in places and places[partner] in takers:
                places[instance] = places[partner]
            elif spec.instances == 1 and not (spec.inputs and spec.observable):
                places[instance] = takers[0]
            else:
                load = Counter(places.values())
                siblings = Counter(places.get(other) for other in spec.ids)
                places[instance] = min(takers, key=lambda n: (siblings[n], load[n] if spec.instances == 1 else 0))
    return places


def with_further_instances(written: Graph, run: Graph, offers: Mapping[str, Offer]) -> dict[str, Offer]:
    """Share out the instances that the run has beyond those of the flow, among the nodes that list their actors."""
    extended = dict(offers)
    for instance in run.ids:
        if instance.number > written.actors[instance.actor].limits[0]:
            listing = [
                node for node, offer in offers.items() if any(i.actor == instance.actor for i in offer.listed or ())
            ]
            for node in listing[(instance.number - 1) % (len(listing) or 1) :][:1]:
                extended[node] = replace(extended[node], listed=(*(extended[node].listed or ()), instance))
    return extended


def new_grants(
    graph: Graph,
    offers: Mapping[str, Offer],
    granted: Mapping[InstanceId, str],
    reserved: Mapping[InstanceId, str],
    *,
    quiet_seconds: float,
) -> dict[InstanceId, str]:
    """Return a node for each instance that can be granted now. The first of `offers` is the coordinator's.

    For each instance, only the nodes that have its labels count. A listed instance goes to the first node that lists
    it, and an unnamed step goes to the node of its input. The other instances wait until no node has joined for a
    while; none has for `quiet_seconds`. They then go to the nodes without a list or, if there are none, to the spares.
    An instance that is reserved for a node that has not joined yet keeps waiting for that node.
    """

    def can_run(node: str, spec: ActorSpec) -> bool:
        return not missing(spec.requires, offers[node].labels if node in offers else ())

    def takers(spec: ActorSpec) -> list[str]:
        unlisted = [node for node, offer in offers.items() if offer.listed is None and can_run(node, spec)]
        if others := [node for node in unlisted if not offers[node].spare]:
            return others if quiet_seconds >= JOINING_SECONDS else []
        return unlisted if quiet_seconds >= SPARE_SECONDS else []

    places, known = dict(granted), set(graph.ids)
    for node, offer in offers.items():
        for instance in offer.listed or ():
            if instance in known and can_run(node, graph.actors[instance.actor]):
                places.setdefault(instance, node)
    held_back = {instance for instance, node in reserved.items() if node not in offers and instance not in places}
    for spec in graph.actors.values():
        for instance in spec.ids if spec.follows else ():
            leaders = graph.actors[spec.follows or ""].ids
            leader, is_paired = leaders[(instance.number - 1) % len(leaders)], spec.instances <= len(leaders)
            if leader in held_back:
                held_back.add(instance)
            elif is_paired and leader in places and instance not in held_back and can_run(places[leader], spec):
                places.setdefault(instance, places[leader])
    places = {i: node for i, node in spread(graph, takers, places).items() if i in places or i not in held_back}
    return {instance: node for instance, node in places.items() if instance not in granted and instance in known}
