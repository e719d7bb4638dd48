"""What a run remembers of its bounded inputs, so that it never answers for other ones."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, TypeAlias

from iceflow.model.graph import InstanceId

_MOST_FILES = 256  # that one worker of a program remembers; full: the one that was read longest ago is forgotten


class InputDigest(NamedTuple):
    digest: str  # see `Source.input_digest`
    files: str = ""  # the path or glob, if the source reads one
    options: str = ""  # how it was read; see `reading_options_of`
    action: str = ""  # which action of a worker program read it; empty in an ordinary flow

    @property
    def subject(self) -> str:
        return f"input {self.files}" if self.files else "input (its items)"


InputDigests: TypeAlias = Mapping[str, InputDigest]  # of one instance, by `files`


def reading_options_of(source: object) -> str:
    """The options with which a file source makes records of its input, in words."""
    options: Mapping[str, object] = getattr(source, "reading_options", dict)()
    return ", ".join(f"{name}={value!r}" for name, value in options.items())


def after_action(known: InputDigests, action: str, read: InputDigests, written: Collection[object]) -> InputDigests:
    """Add the files that an action has read to a worker's inputs. A file that the program writes is not an input."""
    latest = {files: digest._replace(action=action) for files, digest in read.items() if files}
    earlier = [(files, digest) for files, digest in known.items() if files not in latest and files not in written]
    return dict([*earlier, *latest.items()][-_MOST_FILES:])


def disagreement(inputs: Mapping[InstanceId, InputDigests]) -> str | None:
    """Describe two instances that share one input between them, and yet saw different contents."""
    first: dict[tuple[str, ...], tuple[InstanceId, InputDigest]] = {}
    for instance, digests in sorted(inputs.items()):
        for seen in digests.values():
            source = (instance.actor, seen.action, seen.files) if seen.action else (instance.actor,)
            other, expected = first.setdefault(source, (instance, seen))
            if seen.digest != expected.digest:
                return (
                    f"{other} and {instance} each read a part of one {seen.subject}, but their copies of it differ. "
                    f"Give every host the same copy and start again with new state directories. To read different "
                    f"inputs, give each a source of its own, and merge those"
                )
    return None
