"""Decides which host runs each instance."""

from collections import Counter
from collections.abc import Mapping

from iceflow.config.draft import parse_actor_list
from iceflow.config.target import Target
from iceflow.model.errors import ConfigError
from iceflow.model.graph import InstanceId
from iceflow.testbed.topology import Topology


def place(target: Target, topology: Topology, requested: Mapping[str, str]) -> dict[InstanceId, str]:
    """Return a host for every instance, in the graph's order. The first of these rules that applies decides:

    - `requested` maps `actor` or `actor/2` to a host, or to several with commas, which take the instances in turn.
    - The config's `nodes:` names a host.
    - A step without a name of its own goes to the host of its input.
    - Any other instance goes to the first of the hosts that have the fewest.
    """
    graph = target.program.graph
    places: dict[InstanceId, str] = {}
    for actor, names in sorted(requested.items(), key=lambda request: request[0] not in graph.actors):
        try:
            hosts = [topology.host(name) for name in names.split(",")]
            instances = parse_actor_list(graph, [actor])
            if not instances or set(instances) - set(graph.ids):
                raise ConfigError("the flow does not start with that instance")
            if len(hosts) > len(instances):
                raise ConfigError(f"{len(hosts)} hosts are too many, as it has {len(instances)} to place")
        except ConfigError as error:
            raise ConfigError(f"--place {actor}={names}: {error}") from None
        places |= {instance: hosts[number % len(hosts)] for number, instance in enumerate(instances)}
    for node, instances in target.nodes.items():
        for instance in instances:
            if instance in graph.ids and instance not in places:
                if node.lower() not in topology.hosts:
                    raise ConfigError(
                        f"the config's `nodes:` puts {instance} on {node!r}, which is no host in {topology.name}; "
                        f"rename the node, or add --place {instance.actor}=HOST"
                    )
                places[instance] = node.lower()
    load = Counter(places.values())
    for spec in graph.actors.values():
        leaders = graph.actors[spec.follows].ids if spec.follows else []
        for instance in spec.ids:
            if instance in places:
                continue
            if spec.instances <= len(leaders) and leaders[instance.number - 1] in places:
                places[instance] = places[leaders[instance.number - 1]]
            else:
                places[instance] = min(topology.hosts, key=load.__getitem__)
                load[places[instance]] += 1
    return {instance: places[instance] for instance in graph.ids}
