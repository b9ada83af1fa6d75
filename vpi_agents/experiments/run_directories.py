"""Run directories, and the JSON files in them."""

import itertools
import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..data.archive import FileFormatError, write_atomically
from .tasks import Task

SETTINGS_FILE = "settings.json"
LAST_MODEL_FILE = "model.zip"
BEST_MODEL_FILE = "best_model.zip"
BUFFER_FILE = "buffer.zip"


def find_model_path(run_path: str | os.PathLike, use_best: bool) -> Path:
    """Return the path of the last model in the directory `run_path`, or of the best one if `use_best`.

    If `run_path` is a file, it is returned unchanged.
    """
    if Path(run_path).is_file():
        return Path(run_path)
    path = Path(run_path) / (BEST_MODEL_FILE if use_best else LAST_MODEL_FILE)
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist: pass a directory that `vpi train` or `vpi fit` wrote.")
    return path


def read_task_and_episode_cap(run_directory: Path) -> tuple[Task | None, int | None]:
    """Return the task and the episode cap saved in `run_directory`. Each is None if it was not set."""
    with read_json(run_directory / SETTINGS_FILE, "vpi train") as saved:
        task = Task.from_saved(saved["task"]) if saved["task"] else None
        return task, int(saved["episode_cap"]) if saved["episode_cap"] else None


def make_slug(name: str) -> str:
    """Convert `name` to a single safe path component."""
    return re.sub(r"[^\w+=.,-]+", "_", name).strip("._")[:80] or "unnamed"


def create_run_directory(parent: str | os.PathLike, name: str) -> Path:
    """Create and return `parent`/`name`_<n>, with an n that is unique even among concurrent processes."""
    Path(parent).mkdir(parents=True, exist_ok=True)
    prefix = f"{make_slug(name)}_"
    suffixes = [path.name.removeprefix(prefix) for path in Path(parent).iterdir() if path.name.startswith(prefix)]
    run_numbers = itertools.count(max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0) + 1)
    while True:
        run_directory = Path(parent) / f"{prefix}{next(run_numbers)}"
        with suppress(FileExistsError):
            run_directory.mkdir()
            return run_directory


def format_tensorboard_command(log_directory: str | os.PathLike) -> str:
    """Return a shell command that opens `log_directory`, and works even if the virtual environment is not active."""
    executable = Path(sys.executable).with_name("tensorboard")
    is_on_path = shutil.which("tensorboard") == str(executable) or not executable.exists()
    return shlex.join(["tensorboard" if is_on_path else str(executable), "--logdir", os.fspath(log_directory)])


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as stream:
        stream.write(text.encode())


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` atomically, as JSON."""
    write_text(path, json.dumps(content, indent=1) + "\n")


@contextmanager
def read_json(path: Path, command: str) -> Iterator[Any]:
    """Yield the parsed content of `path`, which `command` wrote.

    A parsing or lookup error inside the `with` block is converted to FileFormatError.
    """
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist: pass a directory that `{command}` wrote.")
    try:
        yield json.loads(path.read_bytes())
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise FileFormatError(
            f"{path} is not in the format that `{command}` writes ({error!r}): restore it."
        ) from error
