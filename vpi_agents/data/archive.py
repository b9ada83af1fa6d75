"""The container format of every file: a zip of one JSON header and plain .npy arrays. Reading it runs no code."""

import io
import json
import math
import os
import re
import threading
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

HEADER_NAME = "header.json"
MAX_FILE_BYTES = 16 * 2**30
MAX_HEADER_BYTES = 16 * 2**20

File = str | os.PathLike | IO[bytes] | io.BufferedIOBase

_acquired_locks: set[tuple[int, int, Path]] = set()  # the process id, thread id and directory of each lock


class FileFormatError(ValueError):
    """A file is truncated, corrupt, of another type, or from a newer release."""


class MissingObjectError(ValueError):
    """A file names a function or class that the user must supply."""


@contextmanager
def lock_directory(directory: Path, shared: bool = False) -> Iterator[None]:
    """Hold a reentrant lock between threads and processes: `shared` for reading, or else exclusive, for writing.

    It is an flock on the resolved `directory` itself, so it needs no lock file and is released if the process
    is killed. Where a directory cannot be locked, as on Windows, the block runs without a lock.
    """
    if not shared:
        directory.mkdir(parents=True, exist_ok=True)
    key = (os.getpid(), threading.get_ident(), directory)
    with ExitStack() as cleanup:
        if key not in _acquired_locks:
            cleanup.callback(_acquired_locks.discard, key)
            _acquired_locks.add(key)
            with suppress(OSError, ImportError):
                import fcntl

                cleanup.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
                cleanup.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child may share the descriptor
        yield


@contextmanager
def write_atomically(path: str | os.PathLike) -> Iterator[IO[bytes]]:
    """Yield a stream whose contents replace `path` only once they are complete and flushed to disk."""
    target = Path(path).resolve()
    partial_path = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    with lock_directory(target.parent):
        remove_partial_files(target)
        try:
            with open(partial_path, "xb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            replace_file(partial_path, target)
        finally:
            partial_path.unlink(missing_ok=True)


def remove_partial_files(target: Path) -> None:
    """Delete the partial files of `target`, and of that name with more suffixes. Requires the directory lock."""
    for name in os.listdir(target.parent):
        if re.fullmatch(rf"\.{re.escape(target.name)}(\.\w+)+\.partial", name):
            target.with_name(name).unlink(missing_ok=True)


def replace_file(source: Path, target: Path) -> None:
    """Move `source` over `target` atomically, and preserve the permissions of `target`."""
    if target.exists():
        source.chmod(target.stat().st_mode)
    source.replace(target)


def write(file: File, kind: str, version: int, content: Mapping[str, Any]) -> None:
    """Write an archive to `file`, atomically if it is a path.

    kind: the type of file, such as "model" or "buffer".
    version: the format version to record.
    content: a tree of dicts, lists, tuples, numbers, strings and arrays.
    """
    if isinstance(file, str | os.PathLike):
        with write_atomically(file) as stream:
            return write(stream, kind, version, content)
    arrays: list[np.ndarray] = []
    header = {"format": f"vpi-agents {kind}", "version": version, "content": _pack(content, arrays)}
    if sum(array.nbytes for array in arrays) > MAX_FILE_BYTES - 2 * MAX_HEADER_BYTES:
        raise ValueError(f"This {kind} exceeds {MAX_FILE_BYTES >> 30} GB and could not be loaded: lower buffer_size.")
    try:
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(HEADER_NAME, json.dumps(header))
            for index, array in enumerate(arrays):
                with archive.open(f"{index}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, version=(1, 0), allow_pickle=False)
    except ValueError as error:
        if isinstance(error.__context__, KeyboardInterrupt | SystemExit):  # zipfile cannot close a partly opened member
            raise error.__context__ from None
        raise


def _pack(value: Any, arrays: list[np.ndarray]) -> Any:
    """Return `value` as a JSON tree. Its arrays are appended to `arrays`, and referenced by their index there."""
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {"$array": len(arrays) - 1}
    if isinstance(value, Mapping):
        return {key: _pack(item, arrays) for key, item in value.items()}
    if isinstance(value, tuple):
        return {"$tuple": _pack(list(value), arrays)}
    if isinstance(value, list):
        return [_pack(item, arrays) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"Cannot save a {type(value).__name__}: make it a dataclass of numbers, strings and arrays.")


class ArchiveReader:
    """An open `archive` of type `kind`. `version` is its format version, and `content` is its JSON tree."""

    def __init__(self, archive: zipfile.ZipFile, kind: str) -> None:
        if HEADER_NAME not in archive.namelist():
            raise ValueError(f"it has no {HEADER_NAME}; SB3's own files open with their own algorithm")
        if archive.getinfo(HEADER_NAME).file_size > MAX_HEADER_BYTES:
            raise ValueError(f"its header exceeds {MAX_HEADER_BYTES >> 20} MB")
        header = json.loads(archive.read(HEADER_NAME))
        if header["format"] != f"vpi-agents {kind}":
            raise ValueError(f"it holds a {header['format']}")
        self.version: int = header["version"]
        self.content: dict[str, Any] = header["content"]
        self._archive = archive
        self._node_by_array_index: dict[int, Any] = {}  # the node that references each array

    def unpack(self, node: Any) -> Any:
        """Return `node`, a subtree of `content`, with its arrays read and its tuples restored."""
        if isinstance(node, list):
            return [self.unpack(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$array" in node:
            index = int(node["$array"])
            # With repeated references, a small file could expand to a very large model.
            if self._node_by_array_index.setdefault(index, node) is not node:
                raise ValueError(f"it uses array {index} twice")
            return read_array(self._archive, f"{index}.npy")
        if "$tuple" in node:
            return tuple(self.unpack(node["$tuple"]))
        return {key: self.unpack(item) for key, item in node.items()}


@contextmanager
def read(file: File, kind: str) -> Iterator[ArchiveReader]:
    """Yield a reader for `file` of type `kind`. Exceptions in the block are converted to `FileFormatError`."""
    with open_zip(file, f"vpi-agents {kind}") as archive:
        yield ArchiveReader(archive, kind)


@contextmanager
def open_zip(file: File, format_name: str) -> Iterator[zipfile.ZipFile]:
    """Yield `file` as a zip after checking its declared size, within `wrap_format_errors(file, format_name)`."""
    with wrap_format_errors(file, format_name), zipfile.ZipFile(file) as archive:
        check_declared_size(sum(member.file_size for member in archive.infolist()))
        yield archive


def check_declared_size(byte_count: int) -> None:
    """Raise ValueError if the `byte_count` that a file declares exceeds MAX_FILE_BYTES."""
    if byte_count > MAX_FILE_BYTES:
        raise ValueError(f"it declares {byte_count:,} bytes, more than {MAX_FILE_BYTES >> 30} GB")


@contextmanager
def wrap_format_errors(file: File, format_name: str) -> Iterator[None]:
    """Convert exceptions in the block to a `FileFormatError` that names `file` and its expected `format_name`."""
    try:
        yield
    except FileNotFoundError, PermissionError, IsADirectoryError, MissingObjectError, FileFormatError:
        raise
    except Exception as error:  # corruption can raise nearly any exception of zipfile, zlib, json or numpy
        if isinstance(error, KeyError):
            cause = f"it lacks {error}"
        elif str(error) == "File is not a zip file":
            cause = "it is cut off, or is not a zip file"
        else:
            cause = str(error).rstrip(".")
        name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", "the stream")
        raise FileFormatError(f"Cannot read {name} as a {format_name} file: {cause}.") from error


def read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Return the numeric .npy member `name` of `archive`.

    Memory is allocated for the bytes that are actually read, never for a declared shape.
    """
    with archive.open(name) as member:
        is_version_1 = np.lib.format.read_magic(member) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read_header(member)
        if dtype.kind not in "biuf":
            raise ValueError(f"{name} holds {dtype} values, not numbers")
        expected_byte_count = math.prod(shape) * dtype.itemsize
        if expected_byte_count != archive.getinfo(name).file_size - member.tell():
            raise ValueError(f"{name} declares shape {shape}, which its size does not match")
        data = bytearray()
        while chunk := member.read(1 << 24):
            data += chunk
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran_order else "C")
