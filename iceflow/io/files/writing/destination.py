"""What all file sinks check about their path before a run, and their error for a record that they cannot write."""

import os
import reprlib
from typing import Any

from iceflow.io.files.writing.file_locks import LockedFile
from iceflow.model.errors import OR_SKIP, ConfigError, InputError

CONVERT_IT = "convert it in a step before the sink"


def require_writable(path: str) -> None:
    if os.path.isdir(path) or path.endswith(os.sep):
        raise ConfigError(f"{path} names a directory; name a file to write")
    if not os.path.exists(path):
        require_writable_directory(path, os.path.dirname(path) or ".")
    elif not os.access(path, os.W_OK):
        raise ConfigError(f"cannot write {path}: it is read-only")


def require_writable_directory(path: str, directory: str) -> None:
    if not os.path.isdir(directory):
        raise ConfigError(f"cannot write {path}: there is no directory {directory}")
    if not os.access(directory, os.W_OK | os.X_OK):
        raise ConfigError(f"cannot write {path}: the directory {directory} is not writable")


def require_no_writer(path: str, name: str) -> None:
    """Raise if another run has locked the file at `path`. `name` is the output that the message speaks of."""
    try:
        LockedFile(path, os.O_RDWR, name).close()
    except FileNotFoundError:
        pass
    except OSError as error:
        raise ConfigError(f"cannot write {name}: {error.strerror}") from None


def unwritable(name: str, record: Any, cause: object, remedy: str = CONVERT_IT) -> InputError:
    """Return the error for a record that the format of the output `name` cannot hold."""
    try:
        shown = reprlib.repr(record)
    except ValueError:  # it has an integer with too many digits
        shown = "a record"
    return InputError(f"cannot write {shown} to {name}: {cause}; {remedy}, {OR_SKIP}")
