"""What an owner tells a backup. It travels in envelopes, as the entries of a stream that the backup acknowledges."""

from typing import Annotated, Literal, NamedTuple

import msgspec

from iceflow.cluster.plan.owners import Backup
from iceflow.codec.messages import Count, NodeMessage
from iceflow.model.graph import InstanceId
from iceflow.stream.envelopes.format import StreamId


class BackupEntry(NodeMessage, omit_defaults=True):
    """The content of an entry. The entry's number is that of the commit which the backup has afterwards.

    commits   apply these changes, which follow the commit `after`
    store     throw the copy away, and fetch the whole store
    files     fetch the instance's files, and so complete this `handover`
    probe     only answer

    A grant's `chain` is the `token` of the last store or probe that the backup has dealt with.
    """

    kind: Literal["commits", "store", "files", "probe"]
    token: Annotated[str, msgspec.Meta(max_length=32)]  # a random part of the names, so that none is ever used again
    after: Count = 0
    segments: Annotated[int, msgspec.Meta(ge=1, le=2**22)] = 1
    digest: bytes = b""
    key_id: bytes | None = None
    handover: Count = 0
    attempt: Count = 0  # of the grant that it answers; a backup that has restarted may have missed the entry before


class SealedCommits(NamedTuple):
    """The changes of the commits from `after` + 1 to `number`, encoded and encrypted. Only a tail has several."""

    after: int
    number: int
    payload: bytes
    digest: bytes
    key_id: bytes | None
    written_at: float
    bytes_before: int  # of all earlier payloads of this log


def stream_to(backup: Backup, instance: InstanceId, generation: int) -> StreamId:
    """A backup reads under a name that has the generation, so it hears nothing from an earlier owner."""
    return StreamId(instance, InstanceId(f"{backup.store_id}.{backup.since}", generation), "commits")


def key_token(token: str, backup: Backup) -> str:
    """Return what stands for a token in the names of the content keys that are served to one backup."""
    return f"{token}-{backup.store_id}"
