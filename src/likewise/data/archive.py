"""The saved file: a versioned, uncompressed zip of one JSON manifest and plain arrays.

Nothing in it is code, and reading it takes memory in proportion to its size on disk.
"""

import io
import json
import math
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy

from likewise.data.encoding import decode, encode
from likewise.data.outputs import open_output
from likewise.errors import DataError, LikewiseError
from likewise.numerics.arrays import Array

ARCHIVE_VERSION = 2

_MANIFEST = "manifest.json"
_CORRUPTION_ERRORS = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    RuntimeError,
    SyntaxError,
    TokenError,
    TypeError,
    ValueError,
    zipfile.BadZipFile,
)


def write_archive(path: str | os.PathLike[str], kind: str, content: object) -> None:
    """Save nested plain data, arrays and pandas objects. A failure leaves `path` as it was."""
    arrays: list[Array] = []
    tree = encode(content, arrays)
    manifest = {"format": "likewise", "version": ARCHIVE_VERSION, "kind": kind, "content": tree}
    with open_output(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest, allow_nan=False))
        for index, array in enumerate(arrays):
            with archive.open(f"{index}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, (1, 0), allow_pickle=False)


def read_archive(path: str | os.PathLike[str]) -> tuple[str, Any]:
    """Return the `kind` and `content` that `write_archive` saved at `path`."""
    try:
        with translate_corruption_errors(path), zipfile.ZipFile(path) as archive:
            unread_members = _list_members(archive, os.path.getsize(path))
            manifest = json.loads(archive.read(unread_members.pop(_MANIFEST)))
            if manifest["format"] != "likewise" or not isinstance(manifest["kind"], str):
                raise ValueError("its manifest is of another format")
            if manifest["version"] > ARCHIVE_VERSION:
                raise DataError(
                    f"{path} has format version {manifest['version']}, and this likewise reads "
                    f"up to version {ARCHIVE_VERSION}. Upgrade likewise."
                )
            # Each member can be read once, so repeated references cannot amplify memory use.
            content = decode(
                manifest["content"],
                lambda n: _parse_array(archive.read(unread_members.pop(f"{n}.npy"))),
            )
            if unread_members:
                raise ValueError("it has members that its manifest does not name")
            return manifest["kind"], content
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None


@contextmanager
def translate_corruption_errors(path: object) -> Iterator[None]:
    """Convert errors from content of the wrong type or shape to a `DataError` on `path`."""
    try:
        yield
    except LikewiseError:
        raise
    except _CORRUPTION_ERRORS as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise DataError(
            f"{path} is damaged, or was not saved by likewise: {cause[:200].rstrip('.')}."
        ) from None


def _list_members(archive: zipfile.ZipFile, file_size: int) -> dict[str, zipfile.ZipInfo]:
    members = archive.infolist()
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise ValueError("it is compressed, and a saved file never is")
    if sum(max(member.file_size, member.compress_size) for member in members) > file_size:
        raise ValueError("it claims to hold more than its own size")
    return {member.filename: member for member in members}


def _parse_array(raw: bytes) -> Array:
    """Parse NPY bytes. Unlike `numpy.load`, validate the header against the data length."""
    stream = io.BytesIO(raw)
    npy.read_magic(stream)
    shape, is_fortran_order, dtype = npy.read_array_header_1_0(stream)
    if dtype.kind not in "biufcmMU":
        raise ValueError("it holds an array of pickled objects or records")
    if math.prod(shape) * dtype.itemsize != len(raw) - stream.tell():
        raise ValueError("an array is not of the size that its header states")
    flat = np.frombuffer(raw, dtype, offset=stream.tell())
    return flat.reshape(shape, order="F" if is_fortran_order else "C").copy()
