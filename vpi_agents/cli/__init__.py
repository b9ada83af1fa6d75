"""The `vpi` command. Slow imports are deferred until a subcommand needs them, so that `--help` is fast."""

import os
import signal
import sys
import traceback
from collections.abc import Sequence

from .parser import build_parser

EXIT_USAGE_ERROR = 2
EXIT_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the subcommand in `arguments`, by default those of the process, and return the exit status."""
    options = build_parser().parse_args(arguments)
    sys.path.append(os.getcwd())  # so that module:Id finds a module in the working directory
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return options.handler(options) or 0
    except KeyboardInterrupt:
        print("vpi: interrupted", file=sys.stderr)
        return EXIT_INTERRUPTED
    except Exception as error:
        if not _is_usage_error(error):
            raise
        print("vpi:", *str(error).split(), file=sys.stderr)  # on one line
        return EXIT_USAGE_ERROR


def _is_usage_error(error: Exception) -> bool:
    """Return whether to print `error` without a traceback. An error raised inside a custom env keeps its traceback."""
    import gymnasium as gym

    if isinstance(error, OSError | gym.error.Error):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    raising_module = frames[-1].f_globals.get("__name__", "")
    return isinstance(error, ValueError) and raising_module.startswith(("vpi_agents", "vpi_envs"))
