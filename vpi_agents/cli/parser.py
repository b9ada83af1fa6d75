"""The subcommands of `vpi` and their options."""

import argparse
import difflib
import re
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from .. import __version__
from . import commands
from .values import parse_positive_integer, parse_seed, parse_setting

AGENT_NAMES = ("vpi", "odds-td")


class CommandParser(argparse.ArgumentParser):
    """Reports a usage error in one line, and suggests the closest option to an unknown one."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")

    def parse_known_args(self, *args: Any, **kwargs: Any) -> Any:
        options, unknown_arguments = super().parse_known_args(*args, **kwargs)
        if unknown_arguments:
            argument, _, _ = unknown_arguments[0].partition("=")
            flags = re.findall(r"--[\w-]+", self.format_help())
            close_matches = difflib.get_close_matches(argument, flags, n=1, cutoff=0.7)
            hint = f"did you mean {close_matches[0]}?" if close_matches else "pass settings as --set NAME=VALUE"
            self.error(f"unknown argument {argument}: {hint}")
        return options, unknown_arguments


def build_parser() -> CommandParser:
    """Return the parser of `vpi`. Each subcommand sets `handler`, the function to call with the parsed options."""
    parser = CommandParser(prog="vpi", description="Sparse batch reinforcement learning for Gymnasium.")
    parser.add_argument("--version", action="version", version=f"vpi {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary, add_options in (
        ("train", "Train an agent, with curves for TensorBoard.", _add_train_options),
        ("fit", "Learn from logged transitions, with no simulator.", _add_fit_options),
        ("explain", "Show what a trained policy depends on.", _add_explain_options),
        ("export", "Write a trained policy as ONNX.", _add_export_options),
        ("evaluate", "Evaluate a trained model.", _add_evaluate_options),
        ("compare", "Benchmark these agents against SB3's, and write a report.", _add_compare_options),
    ):
        add_options(subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    return parser


def _add_train_options(parser: CommandParser) -> None:
    parser.add_argument("--env", help="a Gymnasium id, or module:Id for your own")
    _add_env_options(parser)
    parser.add_argument(
        "--timesteps",
        "--steps",
        type=parse_positive_integer,
        metavar="N",
        help="default 10000; with --resume, a new total",
    )
    parser.add_argument("--n-envs", type=parse_positive_integer, default=1, metavar="N")
    parser.add_argument(
        "--resume", metavar="RUN", help="continue an interrupted run, in its directory and with its settings"
    )
    parser.add_argument("--no-progress", action="store_true", help="hide the progress bar")
    _add_agent_options(parser)
    _add_task_options(parser)
    parser.set_defaults(handler=partial(commands.handle_train, get_default=parser.get_default))


def _add_fit_options(parser: CommandParser) -> None:
    parser.add_argument(
        "data",
        metavar="DATA",
        help="a CSV, Excel, Parquet, JSON Lines, HDF5 or .npz file, a directory or quoted pattern of tables, "
        "or the id of a local Minari dataset",
    )
    parser.add_argument("--env", help="the task that was logged, for its spaces and for vpi evaluate")
    parser.add_argument(
        "--model",
        metavar="RUN",
        help="start from this run or model file, whose policy is kept unless a new one is significantly better",
    )
    parser.add_argument(
        "--allow-unproved", action="store_true", help="return the best policy even if its gain is not significant"
    )
    parser.add_argument("--logs", default="logs", metavar="DIR", help="the parent of the run directory (default logs)")
    _add_env_options(parser)
    _add_agent_options(parser)
    _add_table_options(parser)
    parser.set_defaults(handler=commands.handle_fit)


def _add_explain_options(parser: CommandParser) -> None:
    _add_run_options(parser)
    parser.add_argument(
        "--observation",
        nargs="+",
        metavar="VALUE",
        help="explain the action at this observation: its features in order, or NAME=VALUE",
    )
    parser.add_argument(
        "--axes", nargs="+", metavar="INPUT", default=[], help="the one or two features to plot, by name or index"
    )
    parser.add_argument("--max-rules", type=parse_positive_integer, default=12, metavar="N", help="default 12")
    parser.add_argument(
        "--env", help="where to evaluate the rules (default: the run's env, unless that needs an import)"
    )
    _add_env_options(parser)
    parser.set_defaults(handler=commands.handle_explain)


def _add_export_options(parser: CommandParser) -> None:
    _add_run_options(parser)
    parser.add_argument("output", metavar="FILE", help="such as policy.onnx")
    parser.set_defaults(handler=commands.handle_export)


def _add_evaluate_options(parser: CommandParser) -> None:
    _add_run_options(parser)
    parser.add_argument("--episodes", type=parse_positive_integer, metavar="N", help="default 100, or 3 with --render")
    parser.add_argument("--seed", type=parse_seed, default=0)
    parser.add_argument(
        "--env", help="the run's env; needed for module:Id, since a run directory never causes an import"
    )
    _add_env_options(parser)
    parser.add_argument("--render", action="store_true", help="show the episodes in a window")
    parser.add_argument(
        "--video", nargs="?", const="", metavar="FILE", help="record one episode (default RUN/video.mp4)"
    )
    parser.set_defaults(handler=commands.handle_evaluate)


def _add_compare_options(parser: CommandParser) -> None:
    parser.add_argument("--env", nargs="+", help="Gymnasium ids or module:Id (default CartPole-v1)")
    _add_env_options(parser)
    parser.add_argument(
        "--algo",
        nargs="+",
        help="vpi, odds-td, dqn, qrdqn, ppo, maskable-ppo, a2c, sac, td3, tqc; a variant such as "
        "vpi:policy=tiles:gamma=0.99; or random, your own module:function, or a saved model "
        "(default: both agents, and baselines that support the task)",
    )
    parser.add_argument("--seeds", type=parse_positive_integer, metavar="N", help="runs of each pair (default 3)")
    parser.add_argument("--first-seed", type=parse_seed, metavar="SEED", help="default 0")
    parser.add_argument(
        "--timesteps",
        "--steps",
        type=parse_positive_integer,
        metavar="N",
        help="stop every run here; schedules keep their full length",
    )
    parser.add_argument(
        "--agent-timesteps",
        type=parse_positive_integer,
        metavar="N",
        help="the budget of vpi and odds-td alone (default 15000)",
    )
    parser.add_argument(
        "--stop-when-solved", action="store_true", default=None, help="end each baseline run once it has solved"
    )
    parser.add_argument("--threshold", type=float, help="the return that counts as solved (default: the task's own)")
    parser.add_argument(
        "--jobs", type=parse_positive_integer, metavar="N", help="parallel runs (default: one per core)"
    )
    parser.add_argument("--cluster", metavar="ADDRESS", help="submit the runs to this Dask scheduler")
    parser.add_argument("--resume", metavar="DIR", help="finish an interrupted comparison")
    _add_task_options(parser)
    parser.set_defaults(handler=commands.handle_compare)


def _add_env_options(parser: CommandParser) -> None:
    add_list_option = partial(parser.add_argument, nargs="+", action="extend", default=[])
    add_list_option("--env-kwargs", type=parse_setting, metavar="NAME=VALUE", help="arguments of the env")
    add_list_option("--wrapper", metavar="MODULE:NAME", help="wrap the env in these, the first innermost")


def _add_table_options(parser: CommandParser) -> None:
    for role in ("observation", "next-observation", "action", "episode", "time", "mask"):
        parser.add_argument(
            f"--{role}",
            nargs="*",
            metavar="COLUMN",
            help="default: detected by name; pass no value if there is no such column",
        )
    for role in ("reward", "cost", "terminated", "truncated", "done", "propensity"):
        parser.add_argument(f"--{role}", metavar="COLUMN", help="default: detected by name")
    parser.add_argument(
        "--ends", choices=("terminated", "truncated", "every-row"), help="what ends an episode, if no column says"
    )
    parser.add_argument(
        "--time-limit",
        type=parse_positive_integer,
        metavar="N",
        help="episodes this long were truncated, and shorter ones terminated",
    )
    parser.add_argument(
        "--categories", nargs="+", metavar="COLUMN", help="read these as categorical, although they are numeric"
    )
    parser.add_argument(
        "--action-names", nargs="+", metavar="LABEL", help="the action labels, in the order of their codes"
    )
    parser.add_argument("--decimal", choices=(".", ","), help="the decimal mark, where the numbers do not show it")
    parser.add_argument(
        "--dayfirst", action=argparse.BooleanOptionalAction, help="whether 01/02 is in February, where that is unclear"
    )
    parser.add_argument("--encoding", help="of a text file that is not in UTF-8, such as cp1252")
    parser.add_argument("--sheet", help="of a workbook with several datasets")


def _add_task_options(parser: CommandParser) -> None:
    parser.add_argument(
        "--noise-inputs", type=parse_positive_integer, default=0, metavar="N", help="append N irrelevant features"
    )
    parser.add_argument(
        "--noise-autocorrelation", type=float, default=0.0, metavar="R", help="of those features (default 0)"
    )
    parser.add_argument(
        "--action-levels",
        type=parse_positive_integer,
        default=0,
        metavar="N",
        help="discretize each continuous action into N values",
    )
    parser.add_argument(
        "--episode-cap",
        type=parse_positive_integer,
        metavar="N",
        help="truncate evaluation episodes here (default: time limit or 2000)",
    )
    parser.add_argument("--logs", default="logs", metavar="DIR", help="the parent of the run directory (default logs)")


def _add_agent_options(parser: CommandParser) -> None:
    parser.add_argument("--algo", choices=AGENT_NAMES, default="vpi")
    parser.add_argument(
        "--policy", default="rbf", help="rbf (default), tiles, wavelets, fourier, or a sum such as rbf+tiles"
    )
    parser.add_argument("--preset", help="paper, fqi (vpi) or ds-td (odds-td)")
    parser.add_argument("--seed", type=parse_seed, default=0)
    parser.add_argument(
        "--set", type=parse_setting, nargs="+", action="extend", default=[], metavar="NAME=VALUE", help="any setting"
    )


def _add_run_options(parser: CommandParser) -> None:
    parser.add_argument("run_directory", type=Path, metavar="RUN", help="a directory that vpi train or vpi fit wrote")
    parser.add_argument("--best", action="store_true", help="use the best model instead of the last")
