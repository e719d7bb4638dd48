"""What lies where in a state directory, and the file that describes an `iceflow run`.

A node's directory holds the node's own store, and a directory for each instance that it hosts. The directory of an
`iceflow run` holds the run file, the run's keys, and a node's directory for each worker.
"""

import contextlib
import json
import re
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec

from iceflow.codec.messages import as_builtin
from iceflow.model.graph import InstanceId
from iceflow.model.resuming.fingerprint import Fingerprint
from iceflow.model.resuming.input_digests import InputDigest
from iceflow.store import disk
from iceflow.store.directory import FORMAT_VERSION

NODE_STORE = "node.db"
INSTANCE_STORE = "store.db"
RUN_FILE = "run.json"


def node_directory(run: Path, node: str) -> Path:
    return run / "nodes" / node


def instances_directory(state: Path, edition: int) -> Path:
    return state / (f"instances-{edition}" if edition else "instances")


def instance_directory(state: Path, instance: InstanceId, edition: int = 0) -> Path:
    return instances_directory(state, edition) / file_name(instance)


def file_name(instance: InstanceId) -> str:
    """An actor's name may be any text, so this has only its safe characters and a checksum of it all."""
    safe_name = re.sub(r"[^A-Za-z0-9_-]", "_", instance.actor)[:40]
    return f"{safe_name}.{zlib.crc32(instance.actor.encode()):08x}.{instance.number}"


def carry_over(state: Path, edition: int, kept: Mapping[InstanceId, InstanceId], *, durable: bool) -> None:
    """Move the directories of the `kept` instances, given with their earlier names, into `edition`. Erase all others.

    After a kill, calling this again completes it.
    """
    current = instances_directory(state, edition)
    try:
        disk.make_directories(current, durable=durable)
        for instance, earlier in kept.items():
            with contextlib.suppress(FileNotFoundError):
                instance_directory(state, earlier, edition - 1).rename(instance_directory(state, instance, edition))
        if durable:
            disk.flush(current)
    except OSError as error:
        raise disk.unusable(state, error) from None
    for earlier_edition in range(edition):
        erase(instances_directory(state, earlier_edition))


def erase(directory: Path) -> None:
    try:
        shutil.rmtree(directory)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise disk.unusable(directory, error) from None


class RunSummary(msgspec.Struct, kw_only=True):
    """The fields that a run file has in every format. Commands that only look at a run need no more."""

    format: int = FORMAT_VERSION
    nodes: Annotated[list[str], msgspec.Meta(min_length=1)]
    ready: bool  # False until the keys and every node's store have been made
    forwarder: str | None = None  # the URI that the latest start used
    report: dict[str, Any] | None = None  # the final report, once the run has finished

    @classmethod
    def load(cls, directory: Path) -> Self | None:
        """Return None if the directory has no run file, and raise `StoreError` if that cannot be used."""
        try:
            fields = json.loads((directory / RUN_FILE).read_bytes())  # msgspec would refuse a lone surrogate or a NaN
            version = fields.get("format") if type(fields) is dict else None
            if type(version) is not int:
                raise msgspec.ValidationError
            if version > FORMAT_VERSION:
                raise disk.too_new(directory / RUN_FILE, version, FORMAT_VERSION)
            return msgspec.convert(fields, cls)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise disk.unusable(directory, error) from None
        except msgspec.ValidationError:
            raise disk.damaged(directory, f"{RUN_FILE} does not describe a run") from None
        except ValueError as error:
            raise disk.damaged(directory, f"{RUN_FILE}: {error}") from None


class RunFile(RunSummary, kw_only=True):
    """What `iceflow run` stores about its run. Renaming a field needs a migration."""

    application: str
    fingerprint: Fingerprint
    inputs: list[tuple[str, InputDigest]] = []  # once the run has finished: each step that read input, and what it read

    def save(self, directory: Path, *, durable: bool) -> None:
        try:
            disk.replace_file(
                directory / RUN_FILE,
                json.dumps(msgspec.to_builtins(self, enc_hook=as_builtin)).encode(),
                durable=durable,
            )
        except OSError as error:
            raise disk.unusable(directory, error) from None
