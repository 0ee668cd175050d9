"""Atomic replacement of regular files."""

import errno
import os
import secrets
import stat
from contextlib import suppress
from functools import partial
from pathlib import Path

from polymlp.types import FilePath

_SPECIAL_FILE_TYPES = {stat.S_IFIFO: "a pipe", stat.S_IFSOCK: "a socket"}
_MAX_NAME_PREFIX_LENGTH = 50  # In characters. It keeps the temporary name under 255 bytes.


def stat_regular_file(path: FilePath) -> os.stat_result:
    """Return the status of `path`, following symlinks. Raise unless it is a regular file."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if not stat.S_ISREG(status.st_mode):
        file_type = _SPECIAL_FILE_TYPES.get(stat.S_IFMT(status.st_mode), "a device")
        raise ValueError(f"{path} is {file_type}, not a regular file")
    return status


def check_output_path(path: FilePath) -> os.stat_result | None:
    """Return the status of the regular file at `path`, or None if `path` does not exist."""
    with suppress(FileNotFoundError):
        return stat_regular_file(path)
    return None


def write_atomically(path: FilePath, content: bytes) -> None:
    """Write a temporary file next to `path`, and rename it once `content` is on disk."""
    target = Path(os.path.realpath(path))
    # Check both paths: `realpath` cannot resolve /dev/fd/N, and it collapses "missing/..".
    old_status = check_output_path(path) or check_output_path(target)
    # The creation mode must be no more permissive than the old file's, because `chmod` can fail.
    mode = _restrict_group(old_status.st_mode) if old_status else 0o666
    name_prefix = target.name[:_MAX_NAME_PREFIX_LENGTH]
    temporary_path = target.with_name(f".{name_prefix}.{secrets.token_hex(4)}.tmp")
    try:
        file = open(temporary_path, "xb", opener=partial(os.open, mode=mode))  # noqa: SIM115
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        with file:
            file.write(content)
            file.flush()
            if old_status:
                _copy_permissions(old_status, file.fileno())
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def _restrict_group(mode: int) -> int:
    """Return `mode` with only those group permissions that all other users have too.

    A new file can belong to a different group than the file that it replaces.
    """
    others_as_group = (mode & stat.S_IRWXO) << 3
    return mode & (stat.S_IRWXU | others_as_group | stat.S_IRWXO)


def _copy_permissions(old_status: os.stat_result, descriptor: int) -> None:
    """Copy the group and then the mode. If either call fails, the creation mode remains."""
    with suppress(OSError):
        if os.fstat(descriptor).st_gid != old_status.st_gid:
            os.fchown(descriptor, -1, old_status.st_gid)
        os.fchmod(descriptor, stat.S_IMODE(old_status.st_mode))
