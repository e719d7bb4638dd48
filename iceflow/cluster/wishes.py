"""Wishes: an admin's signed requests to the founder, carried in an Interest's parameters."""

from collections.abc import Callable

from iceflow.model.errors import nearest
from iceflow.model.graph import Graph
from iceflow.model.messages import read_message, write_message
from iceflow.net.ask import Ask
from iceflow.net.endpoint import Endpoint, Request
from iceflow.net.name import generic
from iceflow.net.packet import Data, with_parameters
from iceflow.net.signing import Signer, Trust
from iceflow.stream.names import RunNames
from iceflow.stream.site import Site


def ask_to_scale(
    endpoint: Endpoint,
    trust: Trust,
    names: RunNames,
    admin: str,
    founder: str,
    actor: str,
    instances: int,
    done: Callable[[str | None], None],
) -> Ask:
    """`done` gets None if the actor has that many instances, or else the founder's reason."""
    name = names.wish(admin) + generic(endpoint.random.randbytes(8))
    wish = trust.sign(name, write_message(actor=actor, instances=instances))
    name, trailer = with_parameters(names.verdict(founder), write_message(wish=wish, certificate=trust.certificate))

    def on_verdict(data: Data, signer: Signer) -> None:
        done(read_message(data.content, refused=str | None)["refused"])

    return Ask(endpoint, trust, name, on_verdict, hint=names.hint(founder), speaker=founder, trailer=trailer)


def serve_wishes(site: Site, graph: Graph, founder: str) -> None:
    def on_request(request: Request) -> None:
        parcel = read_message(request.parameters or b"", wish=bytes, certificate=bytes)
        data = Data(parcel["wish"])
        wish = read_message(data.content, actor=str, instances=int)

        def verified(signer: Signer | None) -> None:
            if signer is None or not signer.admin:
                refused: str | None = "only an admin key may do that; issue one with `iceflow keys issue --admin`"
            elif signer.node is not None and not data.name.startswith(site.names.wish(signer.node)):
                site.endpoint.drops.count("malformed", data.name, "not a wish for this run")
                return
            else:
                refused = _refusal(graph, wish["actor"], wish["instances"])
            request.reply(site.trust.sign(request.name, write_message(refused=refused)))

        site.trust.learn(parcel["certificate"])
        site.trust.verify(data, verified)

    site.endpoint.serve(site.names.verdict(founder), on_request)


def _refusal(graph: Graph, actor: str, instances: int) -> str | None:
    spec = graph.actors.get(actor)
    if spec is None:
        return f"there is no actor {actor[:100]!r}; {nearest(actor[:100], graph.actors)}"[:2000]
    if instances != spec.instances:
        count = f"{spec.instances} instance{'s' * (spec.instances != 1)}"
        return (
            f"actor {actor!r} keeps its {count}: this version cannot change that while a flow runs. "
            f"Set `instances` and start a new run"
        )
    return None
