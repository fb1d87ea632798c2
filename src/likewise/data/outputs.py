"""Output files: checks of their paths, and atomic replacement."""

import errno
import io
import os
import secrets
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TextIO

from likewise.errors import DataError

type FilePath = str | os.PathLike[str]
#: The device and inode of an existing file, or the resolved path of a new one.
type _FileIdentity = tuple[int, int] | str


@contextmanager
def open_output(path: FilePath) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` only once it is complete and on disk.

    An existing file keeps its mode and group, and a symbolic link keeps its target. A pipe or
    device is written to, not replaced.
    """
    with _report_write_errors(path):
        status = _check_writable(path)
        if status is not None and not stat.S_ISREG(status.st_mode):
            yield (buffer := io.BytesIO())
            Path(path).write_bytes(buffer.getbuffer())
            return
        target = Path(os.path.realpath(path))
        temporary = target.parent / f".likewise-{secrets.token_hex(8)}.part"
        initial_mode = 0o666 if status is None else 0o600
        try:
            with open(
                temporary, "xb", opener=lambda name, flags: os.open(name, flags, initial_mode)
            ) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if status is not None:
                _copy_permissions(status, temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


def check_output_paths(
    outputs: Mapping[str, FilePath | None], inputs: Iterable[FilePath | None]
) -> None:
    """Refuse an output that cannot be written, or is the same file as an input or another output.

    `outputs` maps each option's name to its path. An input may be a directory, which stands for
    its files, or "-" for standard input. Standard output counts as an output.
    """
    requested = {option: path for option, path in outputs.items() if path is not None}
    identities = {"Standard output": _get_stream_identity(sys.stdout)}
    for option, path in requested.items():
        with _report_write_errors(path):
            _check_writable(path)
        identities[f"{option} {path}"] = _get_file_identity(path)
    used_files = dict(_list_inputs(inputs))
    for description, identity in identities.items():
        if identity is None:
            continue
        if identity in used_files:
            raise DataError(
                f"{description} is the same file as {used_files[identity]}, and would overwrite "
                "it. Choose another output path."
            )
        used_files[identity] = description[0].lower() + description[1:]


def _list_inputs(inputs: Iterable[FilePath | None]) -> Iterator[tuple[_FileIdentity | None, str]]:
    for source in filter(None, inputs):
        if source == "-":
            yield _get_stream_identity(sys.stdin), "standard input"
            continue
        for path in Path(source).rglob("*") if os.path.isdir(source) else [source]:
            yield _get_file_identity(path), f"the input {path}"


def _get_file_identity(path: FilePath) -> _FileIdentity | None:
    try:
        return _get_regular_file_identity(os.stat(path))
    except OSError:
        return os.path.normcase(os.path.realpath(path))


def _get_stream_identity(stream: TextIO) -> _FileIdentity | None:
    try:
        return _get_regular_file_identity(os.fstat(stream.fileno()))
    except OSError, AttributeError:
        return None


def _get_regular_file_identity(status: os.stat_result) -> _FileIdentity | None:
    """Return None for a pipe or device, which a write cannot destroy."""
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def _check_writable(path: FilePath) -> os.stat_result | None:
    """Return the status of `path`, or None if it is new. Raise OSError if it cannot be written."""
    directory = os.path.dirname(os.path.realpath(path))
    try:
        status = os.stat(path)
    except FileNotFoundError:
        if not os.path.isdir(directory):
            raise OSError(errno.ENOENT, f"the directory {directory} does not exist") from None
        status = None
    if status is not None and stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, "it is a directory")
    if status is not None and not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, "the file is read-only")
    if (status is None or stat.S_ISREG(status.st_mode)) and not os.access(directory, os.W_OK):
        raise OSError(errno.EACCES, f"the directory {directory} is read-only")
    return status


def _copy_permissions(status: os.stat_result, path: Path) -> None:
    mode = stat.S_IMODE(status.st_mode)
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(path, -1, status.st_gid)
            os.chown(path, status.st_uid, -1)
        if path.stat().st_gid != status.st_gid:
            mode &= ~stat.S_IRWXG  # They were granted to another group.
    path.chmod(mode)


@contextmanager
def _report_write_errors(path: FilePath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error.strerror or error}.") from None
