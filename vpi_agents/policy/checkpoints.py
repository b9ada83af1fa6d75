"""The paths of model and buffer files, and the protocol that saves the two together.

A model file contains no transition, so that it can be shared. An agent's transitions go in the sidecar file
NAME.experience next to NAME.zip, and both files store the same random checkpoint id. Under a lock, the buffer is first
written as NAME.experience.pending. Replacing the model file commits the save, and the pending file is then renamed.
`_recover_save` handles an interruption.

`owned_checkpoint_ids` are the checkpoints whose transitions an agent's buffer has loaded or saved. Any other buffer
that a save would overwrite is backed up with its checkpoint id as a suffix, where its own model still finds it.
"""

import glob
import os
import re
import uuid
import warnings
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..data import archive
from ..data.archive import File, FileFormatError
from . import serialization
from .redaction import redact_unused_labels
from .serialization import AgentRecord, BufferRecord, PolicyRecord

CHECKPOINT_ID_PATTERN = re.compile("[0-9a-f]{32}")


def write_model(
    file: File,
    policy: PolicyRecord,
    agent: AgentRecord | Mapping[str, Any] | None = None,
    buffer: BufferRecord | None = None,
    embed_buffer: bool = False,
    owned_checkpoint_ids: Set[str] = frozenset(),
) -> None:
    """Save `policy`, `agent` and `buffer` atomically, and back up any transitions that the save would destroy.

    file: a path, to which .zip is added if it is missing, or a stream.
    agent: if None, an agent of the same task that is already in `file` keeps its settings, counters and transitions.
    buffer: has a new checkpoint id. A stream that is not a named file has no sidecar, and needs `embed_buffer`.
    embed_buffer: whether to write `buffer` into the model file instead of the sidecar file.
    owned_checkpoint_ids: the checkpoints whose buffers may be overwritten or deleted.
    """
    if isinstance(file, str | os.PathLike):
        file = _add_zip_suffix(file)
    policy = redact_unused_labels(policy)
    embedded_buffer = buffer if embed_buffer else None
    checkpoint_id = embedded_buffer.checkpoint_id if embedded_buffer else None
    path = _resolve_path(file)
    if path is None:
        return serialization.write_model(file, policy, agent, checkpoint_id, embedded_buffer)

    buffer_path, pending_path = _get_buffer_paths(path)
    with archive.lock_directory(path.parent):
        _recover_save(path)
        old_buffer = _read_overwritten_buffer(path)
        if agent is None:
            with suppress(FileNotFoundError, FileFormatError), open_model(path) as model:
                agent = model.read_agent_entries(policy)
                checkpoint_id = model.read_checkpoint_id() if agent else None
            if agent and old_buffer:  # `Policy.save` embeds no transitions, so they move to the sidecar file
                buffer = replace(old_buffer, checkpoint_id=uuid.uuid4().hex)
        is_superseded = old_buffer and buffer and _is_superseded(old_buffer, buffer, owned_checkpoint_ids)
        extracted_path = _get_backup_path(buffer_path, old_buffer.checkpoint_id if old_buffer else None)
        old_inode = old_buffer and path.stat().st_ino
        backup_path = None
        try:
            if old_buffer and not (is_superseded and embed_buffer):  # a pending file must never be the only copy
                serialization.write_buffer(extracted_path, old_buffer)
            if buffer and not embed_buffer:
                serialization.write_buffer(pending_path, buffer)
                backup_path = _back_up_buffer_file(buffer_path, buffer, owned_checkpoint_ids)
                serialization.write_model(file, policy, agent, buffer.checkpoint_id)
                archive.replace_file(pending_path, buffer_path)
            else:
                serialization.write_model(file, policy, agent, checkpoint_id, embedded_buffer)
            for old_backup in path.parent.glob(f"{glob.escape(buffer_path.name)}.*") if buffer else ():
                if old_backup.suffix[1:] in owned_checkpoint_ids or (is_superseded and old_backup == extracted_path):
                    old_backup.unlink()
        except BaseException:
            if old_buffer and path.stat().st_ino == old_inode:  # the file that contains `old_buffer` was not replaced
                extracted_path.unlink(missing_ok=True)
            _recover_save(path)
            if is_superseded:
                extracted_path.unlink(missing_ok=True)
            raise
    _warn_if_backed_up(path, extracted_path if old_buffer and not is_superseded else None)
    _warn_if_backed_up(buffer_path, backup_path)


@contextmanager
def open_model(file: File, custom_objects: Mapping[str, Any] | None = None) -> Iterator[serialization.ModelReader]:
    """Yield a reader of the model in `file`, whose .zip suffix is optional.

    Within the block, concurrent saves wait, and exceptions are converted to `FileFormatError`.
    custom_objects: the user's functions and classes that the file names, by name.
    """
    file = _find_model_file(file)
    path = _resolve_path(file)
    lock = archive.lock_directory(path.parent, shared=True) if path else nullcontext()
    with lock, archive.read(file, "model") as reader:
        yield serialization.ModelReader(reader, custom_objects or {})


def read_experience(file: File, model: serialization.ModelReader) -> BufferRecord | None:
    """Return the buffer that was saved with `model`, the reader of `file`, or None if it is not found."""
    checkpoint_id = model.read_checkpoint_id()
    if checkpoint_id is not None and not CHECKPOINT_ID_PATTERN.fullmatch(checkpoint_id):
        raise ValueError(f"its checkpoint id, pairing={checkpoint_id!r:.50}, is damaged; use an intact copy")
    if embedded_buffer := model.read_embedded_buffer():
        return embedded_buffer
    model_path = _resolve_path(_find_model_file(file))
    if model_path is None:
        return None
    buffer_path, pending_path = _get_buffer_paths(model_path)
    for path in (_get_backup_path(buffer_path, checkpoint_id), pending_path, buffer_path) if checkpoint_id else ():
        if path.is_file() and (buffer := serialization.read_buffer(path)).checkpoint_id == checkpoint_id:
            return buffer
    if buffer_path.is_file():
        warnings.warn(
            f"{buffer_path} contains the transitions of another save, so this model is loaded with an empty buffer. "
            "To continue training on them, pass that file to load_replay_buffer().",
            stacklevel=3,
        )
    return None


def write_buffer(file: File, buffer: BufferRecord, owned_checkpoint_ids: Set[str]) -> None:
    """Write `buffer` to `file`. As in SB3, a path with no suffix gets .pkl.

    An existing file is backed up, unless it is in `owned_checkpoint_ids` or its transitions are a prefix of `buffer`.
    """
    if not isinstance(file, str | os.PathLike):
        return serialization.write_buffer(file, buffer)
    path = Path(file if Path(file).suffix else f"{os.fspath(file)}.pkl").resolve()
    with archive.write_atomically(path) as stream:
        serialization.write_buffer(stream, buffer)
        backup_path = _back_up_buffer_file(path, buffer, owned_checkpoint_ids)
    _warn_if_backed_up(path, backup_path)


def read_buffer(file: File) -> BufferRecord:
    """Return the buffer in `file`, a stream or a path whose .pkl suffix is optional."""
    if isinstance(file, str | os.PathLike):
        pkl_path = Path(f"{os.fspath(file)}.pkl")
        if pkl_path.is_file() and not (Path(file).suffix and Path(file).is_file()):
            file = pkl_path
    return serialization.read_buffer(file)


def _add_zip_suffix(path: str | os.PathLike) -> Path:
    return Path(f"{os.fspath(path).removesuffix('.zip')}.zip")


def _find_model_file(file: File) -> File:
    """Return `file` with .zip added, unless it is a stream or exists only without that suffix."""
    if isinstance(file, str | os.PathLike) and (_add_zip_suffix(file).is_file() or not Path(file).is_file()):
        return _add_zip_suffix(file)
    return file


def _resolve_path(file: File) -> Path | None:
    """Return the absolute path of `file`, or None for a stream that is not a named file."""
    if isinstance(file, str | os.PathLike):
        return Path(file).resolve()
    name = getattr(file, "name", None)
    return Path(name).resolve() if isinstance(name, str) and os.path.isfile(name) else None


def _get_buffer_paths(model_path: Path) -> tuple[Path, Path]:
    """Return the path of the sidecar file of `model_path`, and its temporary path during a save."""
    name = f"{model_path.name.removesuffix('.zip')}.experience"
    return model_path.with_name(name), model_path.with_name(f"{name}.pending")


def _recover_save(model_path: Path) -> None:
    """Complete an interrupted save if it had replaced `model_path`, and otherwise roll it back. Requires the lock."""
    buffer_path, pending_path = _get_buffer_paths(model_path)
    with suppress(FileNotFoundError, FileFormatError):
        checkpoint_id = serialization.read_checkpoint_id(model_path, "model")
        if pending_path.is_file() and serialization.read_checkpoint_id(pending_path) == checkpoint_id:
            archive.replace_file(pending_path, buffer_path)
        elif not buffer_path.exists() and (backup_path := _get_backup_path(buffer_path, checkpoint_id)).is_file():
            backup_path.replace(buffer_path)
    pending_path.unlink(missing_ok=True)
    archive.remove_partial_files(buffer_path)
    archive.remove_partial_files(model_path)


def _get_backup_path(path: Path, checkpoint_id: str | None) -> Path:
    """Return `path` with `checkpoint_id` as a suffix, or with a random id if that is missing or invalid.

    Files of older formats have no id, and a damaged id must not become part of a path.
    """
    is_valid = isinstance(checkpoint_id, str) and CHECKPOINT_ID_PATTERN.fullmatch(checkpoint_id)
    return path.with_name(f"{path.name}.{checkpoint_id if is_valid else uuid.uuid4().hex}")


def _back_up_buffer_file(path: Path, new_buffer: BufferRecord, owned_checkpoint_ids: Set[str]) -> Path | None:
    """Rename `path` and return its backup path, or return None if it is empty or `new_buffer` supersedes it."""
    if not path.is_file() or not path.stat().st_size:
        return None
    checkpoint_id = None
    with suppress(FileFormatError):  # an unreadable file may still contain transitions
        checkpoint_id = serialization.read_checkpoint_id(path)
        if checkpoint_id in owned_checkpoint_ids or _is_superseded(
            serialization.read_buffer(path), new_buffer, owned_checkpoint_ids
        ):
            return None
    return path.replace(_get_backup_path(path, checkpoint_id))


def _read_overwritten_buffer(path: Path) -> BufferRecord | None:
    """Return the buffer that overwriting `path` would destroy: a model's embedded buffer, or a buffer file."""
    with suppress(FileNotFoundError, FileFormatError), open_model(path) as model:
        return model.read_embedded_buffer()
    with suppress(FileNotFoundError, FileFormatError):
        return serialization.read_buffer(path)
    return None


def _is_superseded(old_buffer: BufferRecord, new_buffer: BufferRecord, owned_checkpoint_ids: Set[str]) -> bool:
    """Return whether `old_buffer` is in `owned_checkpoint_ids`, or is a prefix of `new_buffer`.

    It is a prefix after a rerun with the same seed, and after loading a file of an older format.
    """
    old_count = len(old_buffer.transitions)
    return old_buffer.checkpoint_id in owned_checkpoint_ids or all(
        np.array_equal(getattr(new_buffer.transitions, name)[:old_count], getattr(old_buffer.transitions, name))
        for name in ("observations", "actions", "rewards", "next_observations")
    )


def _warn_if_backed_up(path: Path, backup_path: Path | None) -> None:
    if backup_path:
        warnings.warn(
            f"{path} contained transitions that this save would have lost, so they are now in {backup_path}: "
            "to add them to this model's buffer, pass that file to load_replay_buffer(..., append=True) and save "
            "again. Delete it if you do not need them.",
            stacklevel=4,
        )
