"""Grants: the only thing that lets a node run an instance."""

from collections.abc import Callable

from iceflow.model.errors import Malformed
from iceflow.model.graph import InstanceId
from iceflow.model.messages import read_message, write_message
from iceflow.net.drops import Drops
from iceflow.net.packet import Data
from iceflow.net.signing import Signer, Trust
from iceflow.stream.names import RunNames

_GENERATION = 1  # an instance is granted once


def make_grant(trust: Trust, names: RunNames, founder: str, instance: InstanceId, node: str, store: str) -> bytes:
    return trust.sign(names.grant(founder, instance, _GENERATION), write_message(node=node, store=store))


def verify_grant(
    trust: Trust,
    drops: Drops,
    names: RunNames,
    founder: str,
    instance: InstanceId,
    grant: bytes,
    done: Callable[[tuple[str, str] | None], None],
) -> None:
    """Call `done` with the node and the store that the founder gave `instance` to, or with None."""
    name = names.grant(founder, instance, _GENERATION)
    try:
        data = Data(grant)
        fields = read_message(data.content, node=str, store=str)
        if data.name != name:
            raise Malformed("a grant of another instance, run or founder")
    except Malformed as error:
        drops.count("malformed", name, str(error))
        done(None)
        return

    def verified(signer: Signer | None) -> None:
        done(None if signer is None else (fields["node"], fields["store"]))  # the schema ties the name to the key

    trust.verify(data, verified)
