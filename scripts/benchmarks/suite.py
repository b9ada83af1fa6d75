"""One configuration on the twenty tasks of the suite, as a Markdown table."""

import argparse
import contextlib
import io
import math
import sys
from pathlib import Path

import numpy as np
from _shared import format_steps_to_solve, print_header, print_row
from _suite_tasks import CASES, CONTINUOUS, DISPATCHERS, MEMORY, REWRITTEN, SUITE

from vpi_agents import compare
from vpi_agents.cli.values import parse_positive_integer, parse_seed, parse_variant
from vpi_agents.evaluation import Evaluator, RandomPolicy
from vpi_agents.experiments.race import ALGORITHMS, Entrant
from vpi_agents.experiments.run_directories import create_run_directory, read_json, write_json

CONFIG_FILENAME = "suite.json"
DEFAULT_CONFIG = {"algo": "vpi", "tasks": list(SUITE), "seeds": 10, "first_seed": 0, "timesteps": None}
MIN_PASS_FRACTION = 0.8  # of the seeds, which must reach the target or be stable
MAX_RETURN_DROP = 0.05  # from the best policy to the last, as a fraction of the target minus the random return
TABLE_HEADERS = (
    "Task",
    "Budget",
    "Target",
    "Median",
    "Worst",
    "Reach",
    "Met",
    "Hold",
    "Steps to solve",
    "CPU s to solve",
    "CPU s",
)


def compute_random_return(task):
    evaluator = Evaluator(task.make_evaluation_env)
    episodes = evaluator.run_episodes(RandomPolicy(evaluator.envs[0].action_space), range(task.episodes))
    evaluator.close()
    return episodes.returns.mean()


def is_stable(result, target, random_return):
    return result["best_return"] - result["final_return"] <= MAX_RETURN_DROP * (target - random_return)


def has_enough_passes(pass_count, seed_count):
    return pass_count / seed_count >= MIN_PASS_FRACTION


def count_tasks(passed):
    """Format how many tasks passed, from `passed` by case name. A task passes if all its cases were run and passed."""
    groups = {CASES[name].group for name in passed}
    failed_groups = {case.group for case in CASES.values() if not passed.get(case.name)}
    return f"{len(groups - failed_groups)} of {len(groups)}"


def run_case(case, budget, config, output_directory, jobs):
    """Return the `Summary` of `case`. Each case is a separate comparison, since budgets differ."""
    case_directory = output_directory / case.name
    with contextlib.redirect_stdout(io.StringIO()):
        comparison = compare(
            case.task,
            Entrant(*parse_variant(config["algo"], ALGORITHMS), label=config["algo"]),
            seeds=config["seeds"],
            first_seed=config["first_seed"],
            timesteps=budget,
            score_best=True,
            jobs=jobs,
            logs=case_directory,
            resume=next((path.parent for path in case_directory.glob("*/comparison.json")), None),
        )
    for failure in comparison.failures:
        print(f"Failed: {failure}", file=sys.stderr)
    return comparison.summaries[0]


def run_suite(config, output_directory, jobs):
    """Print a table row as each case finishes. Return the number of runs that failed."""
    seed_count = config["seeds"]
    is_target_met, is_met_and_stable = {}, {}
    failure_count = 0
    print_header(*TABLE_HEADERS)
    for name in config["tasks"]:
        case = CASES[name]
        budget = min(case.budget, config["timesteps"] or case.budget)
        summary = run_case(case, budget, config, output_directory, jobs)
        failure_count += seed_count - len(summary.completed_results)
        returns = [result.get("final_return", -math.inf) for result in summary.results.values()]
        random_return = compute_random_return(case.task)
        stable_count = sum(
            is_stable(result, case.target, random_return) for result in summary.completed_results.values()
        )
        is_target_met[name] = has_enough_passes(summary.final_solved_count, seed_count)
        is_met_and_stable[name] = is_target_met[name] and has_enough_passes(stable_count, seed_count)
        print_row(
            name,
            f"{budget:,}",
            f"{case.target:g}",
            f"{np.median(returns):.4g}",
            f"{min(returns):.4g}",
            f"{summary.final_solved_count}/{seed_count}",
            "yes" if is_target_met[name] else "no",
            f"{stable_count}/{seed_count}",
            format_steps_to_solve(summary),
            summary.seconds_to_solve if math.isfinite(summary.seconds_to_solve) else "-",
            summary.compute_median("cpu_seconds"),
        )
    last_seed = config["first_seed"] + seed_count - 1
    print(f"\n`{config['algo']}` on seeds {config['first_seed']} to {last_seed}.", end=" ")
    print(f"Tasks met: {count_tasks(is_target_met)}. Met and holding: {count_tasks(is_met_and_stable)}.")
    return failure_count


def main():
    parser = argparse.ArgumentParser(prog="scripts/benchmark suite", description=__doc__)
    add_argument = parser.add_argument
    add_argument("--algo", help="as in vpi compare, such as odds-td or vpi:gamma=0.98 (default vpi)")
    add_argument("--tasks", nargs="+", choices=CASES, metavar="TASK", help=f"default: {', '.join(SUITE)}")
    for flag, group in (
        ("--continuous", CONTINUOUS),
        ("--dispatchers", DISPATCHERS),
        ("--rewritten", REWRITTEN),
        ("--memory", MEMORY),
    ):
        add_argument(flag, dest="tasks", action="store_const", const=list(group), help=", ".join(group))
    add_argument("--seeds", type=parse_positive_integer, metavar="N", help="default 10")
    add_argument("--first-seed", type=parse_seed, metavar="SEED", help="default 0")
    add_argument(
        "--timesteps", type=parse_positive_integer, metavar="N", help="limit every budget to this, for a quick trial"
    )
    add_argument("--jobs", type=parse_positive_integer, metavar="N", help="runs at once (default: one a core)")
    add_argument("--logs", default="logs", metavar="DIR", help="parent of the output directory (default logs)")
    add_argument(
        "--resume", type=Path, metavar="DIR", help="finish an interrupted suite, or print a finished one again"
    )
    options = parser.parse_args()
    overrides = {name: value for name, value in vars(options).items() if name in DEFAULT_CONFIG and value is not None}
    if options.resume:
        if overrides:
            parser.error(f"a resumed suite keeps its settings: drop --{min(overrides).replace('_', '-')}")
        output_directory = options.resume
        with read_json(output_directory / CONFIG_FILENAME, parser.prog) as saved:
            config = saved
    else:
        config = DEFAULT_CONFIG | overrides
        output_directory = create_run_directory(options.logs, "suite")
        write_json(output_directory / CONFIG_FILENAME, config)
    print(f"If interrupted: {parser.prog} --resume {output_directory}", file=sys.stderr)
    failure_count = run_suite(config, output_directory, options.jobs)
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
