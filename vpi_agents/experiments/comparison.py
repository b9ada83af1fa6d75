"""`compare`: benchmarks every entrant on every task and seed, and writes the results to one directory."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym
from joblib import cpu_count
from tqdm import tqdm

from .. import __version__
from . import workers
from .baselines import BASELINES
from .curves import write_events
from .outputs import print_results, write_csv, write_report
from .race import BENCHMARK_CONFIG_KEYS, ENTRANT_KEYS, BenchmarkConfig, BenchmarkRun, Entrant, is_function_reference
from .ranking import describe_ranking
from .run_directories import create_run_directory, format_tensorboard_command, make_slug, read_json, write_json
from .summary import Summary, summarize_runs
from .tasks import Task, TaskOptions, to_json_value

MANIFEST_FILE = "comparison.json"
RESULT_FILE = "result.json"
DEFAULT_TASKS = ("CartPole-v1",)
DEFAULT_ENTRANTS = ("vpi", "odds-td", "dqn", "sac", "ppo", "maskable-ppo")
VERSIONED_PACKAGES = ("stable-baselines3", "gymnasium", "numpy", "scipy", "torch")
EQUIVALENT_VERSIONS = ("0.4.0",)  # releases that train as this one does up to rounding, so that results may be mixed

TaskLike = str | Callable[[], gym.Env] | Task


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    folder: the output directory.
    summaries: one for each task and entrant.
    failures: one message for each run that failed.
    """

    folder: Path
    summaries: list[Summary]
    failures: list[str]

    @property
    def verdict(self) -> str:
        """A sentence on which entrant ranks first, and by what margin."""
        return describe_ranking(self.summaries)


def compare(
    envs: TaskLike | Sequence[TaskLike] | Mapping[str, TaskLike] | None = None,
    algos: Any = None,
    *,
    jobs: int | None = None,
    cluster: str | None = None,
    logs: str | os.PathLike = "logs",
    resume: str | os.PathLike | None = None,
    **options: Any,
) -> Comparison:
    """Benchmark `algos` on `envs`, print the results, write curves, a CSV and an HTML report, and return the results.

    envs: Gymnasium ids, functions that return a new env, or `Task`s. The keys of a dict are their labels.
    algos: "vpi", "odds-td", a key of `BASELINES`, a fixed policy as listed in `Entrant`, or an `Entrant` for a
        variant or a label. Each runs on the tasks that it supports. The default is both agents, DQN or SAC, PPO,
        and MaskablePPO on tasks with action masks.
    jobs: the number of parallel runs, by default one per core.
    cluster: the address of a Dask scheduler to use instead of local processes.
    logs: the parent of the output directory.
    resume: the output directory of a comparison to finish. Other arguments must match its saved ones.
    options: `seeds`, `first_seed`, `timesteps`, `agent_timesteps`, `stop_when_solved`, `episode_cap` and `score_best`.
    """
    options = {name: value for name, value in options.items() if value is not None}
    if unknown_names := set(options) - set(BenchmarkConfig.get_names()):
        raise ValueError(
            f"compare has no option {min(unknown_names)!r}: it takes {', '.join(BenchmarkConfig.get_names())}."
        )
    if resume is not None:
        with read_json(Path(resume) / MANIFEST_FILE, "vpi compare") as saved_manifest:
            options = BENCHMARK_CONFIG_KEYS.decode_fields(saved_manifest["rules"]) | options
            saved_tasks = [Task.from_saved(task) for task in saved_manifest["tasks"]]
            saved_entrants = [dict(entrant) for entrant in saved_manifest["entrants"]]
        envs = envs or [TaskOptions().apply_to_task(task) for task in saved_tasks]
        algos = algos or [_restore_entrant(entrant) for entrant in saved_entrants]
    elif envs is None and algos is None and not options:
        print("With no options: CartPole-v1, 3 seeds each of VPI, ODDS-TD, DQN and PPO. It takes under five minutes.")
    tasks = _convert_to_tasks(envs or DEFAULT_TASKS)
    entrants = _convert_to_entrants(algos) if algos else _select_default_entrants(tasks)
    config = BenchmarkConfig(**options)
    seeds = range(config.first_seed, config.first_seed + config.seeds)
    pairs = _find_supported_pairs(tasks, entrants)
    runs = [BenchmarkRun(task, entrant, seed, config) for seed in seeds for task, entrant in pairs]
    _validate_unique_slugs([task.name for task in tasks])
    _validate_unique_slugs([entrant.name for entrant in entrants])
    _validate_models([run for run in runs if run.seed == config.first_seed])
    manifest = _build_manifest(tasks, entrants, config)
    if resume is not None:
        _validate_manifest_unchanged(saved_manifest, manifest, resume)

    with workers.connect_to_cluster(cluster) if cluster else nullcontext() as client:
        output_directory = create_run_directory(logs, "compare") if resume is None else Path(resume)
        write_json(output_directory / MANIFEST_FILE, manifest)
        run_results = _collect_results(runs, output_directory, jobs or cpu_count(), client)
    summaries = summarize_runs(run_results)
    failures = [f"{run}: {result['error']}" for run, result in run_results if "error" in result]
    write_csv(output_directory / "evaluations.csv", summaries)
    write_report(output_directory / "report.html", summaries, failures, manifest)
    print_results(summaries, failures)
    print(f"Report: {output_directory / 'report.html'}\nCurves: {format_tensorboard_command(output_directory)}")
    return Comparison(output_directory, summaries, failures)


def _convert_to_tasks(envs: Any) -> list[Task]:
    if isinstance(envs, Mapping):
        tasks = _convert_to_tasks(list(envs.values()))
        return [replace(task, label=label) for label, task in zip(envs, tasks, strict=True)]
    return [env if isinstance(env, Task) else Task(env) for env in _ensure_list(envs)]


def _convert_to_entrants(algos: Any) -> list[Entrant]:
    return [algo if isinstance(algo, Entrant) else Entrant(algo) for algo in _ensure_list(algos)]


def _restore_entrant(saved: dict[str, Any]) -> Entrant:
    """Return the entrant in `saved`, unless it is a function or an object: a saved name must never cause an import."""
    if is_function_reference(saved["algo"]) or str(saved["algo"]).startswith(("function:", "<")):
        raise ValueError(
            f"The saved comparison includes your own {saved['label']}, which is not loaded from a file: "
            "pass all of its entrants again, with algos= or --algo."
        )
    return Entrant(**ENTRANT_KEYS.decode_fields(saved))


def _select_default_entrants(tasks: list[Task]) -> list[Entrant]:
    installed = [
        Entrant(algo) for algo in DEFAULT_ENTRANTS if algo not in BASELINES or find_spec(BASELINES[algo].module)
    ]
    return [entrant for entrant in installed if any(map(entrant.supports_task, tasks))]


def _find_supported_pairs(tasks: list[Task], entrants: list[Entrant]) -> list[tuple[Task, Entrant]]:
    """Return the (task, entrant) pairs that can run. Raise ValueError if an entrant supports no task."""
    pairs = [(task, entrant) for task in tasks for entrant in entrants if entrant.supports_task(task)]
    for entrant in entrants:
        if not any(entrant is paired_entrant for _, paired_entrant in pairs):
            baseline = BASELINES[entrant.algo]
            space_names = " or ".join(space_class.__name__ for space_class in baseline.action_spaces)
            raise ValueError(
                f"{entrant.name} needs {space_names} actions{' with masks' if baseline.requires_masks else ''}, "
                f"unlike {', '.join(task.name for task in tasks)}: remove it, or omit algos (--algo) for the defaults."
            )
    return pairs


def _ensure_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _validate_unique_slugs(names: list[str]) -> None:
    name_by_slug: dict[str, str] = {}
    for name in names:
        slug = make_slug(name).lower()
        if slug in name_by_slug:
            raise ValueError(
                f"{name_by_slug[slug]!r} and {name!r} map to the same directory {slug!r}: "
                "remove one, or give each a distinct label."
            )
        name_by_slug[slug] = name


def _validate_models(runs: list[BenchmarkRun]) -> None:
    """Build each model once, so that an invalid argument raises before any run starts."""
    for run in runs:
        if not run.entrant.is_trainable:
            with run.task.make() as env:
                run.entrant.load_fixed_policy(env, run.seed)
            continue
        try:
            model = run.build_model().model
        except SystemExit:
            continue  # the env called sys.exit, which its runs will report as a failure
        except TypeError as error:
            raise ValueError(f"Cannot build {run.entrant.name} ({error}): check its settings.") from error
        assert model.env is not None
        model.env.close()


def _build_manifest(tasks: list[Task], entrants: list[Entrant], config: BenchmarkConfig) -> dict[str, Any]:
    """Return the content of MANIFEST_FILE: everything that must be unchanged when the comparison resumes."""
    return {
        "tasks": [task.to_saved() | {"label": task.name} for task in tasks],
        "entrants": [
            to_json_value(ENTRANT_KEYS.encode_fields(entrant) | {"label": entrant.name}) for entrant in entrants
        ],
        "rules": BENCHMARK_CONFIG_KEYS.encode_fields(config),
        "versions": {"vpi-agents": __version__} | {name: metadata.version(name) for name in VERSIONED_PACKAGES},
    }


def _validate_manifest_unchanged(
    saved_manifest: Mapping[str, Any], manifest: Mapping[str, Any], output_directory: str | os.PathLike
) -> None:
    for section, current in manifest.items():
        saved = saved_manifest.get(section)
        if isinstance(saved, dict) and saved.get("vpi-agents") in EQUIVALENT_VERSIONS:
            saved = saved | {"vpi-agents": __version__}
        if saved == current:
            continue
        if isinstance(saved, dict):
            current = {key: value for key, value in current.items() if saved.get(key) != value}
            saved = {key: saved.get(key) for key in current}
        raise ValueError(
            f"{output_directory} was started with {section} {saved}, not {current}: "
            "restore those, or start a new comparison."
        )


def _collect_results(
    runs: list[BenchmarkRun], output_directory: Path, jobs: int, client: Any
) -> list[tuple[BenchmarkRun, dict[str, Any]]]:
    """Return each run with its result. Execute the runs with no successful saved result, and save each as it ends."""
    run_directories = [
        output_directory / make_slug(run.task.name) / make_slug(run.entrant.name) / f"seed{run.seed}" for run in runs
    ]
    results: dict[int, dict[str, Any]] = {}
    for index, run_directory in enumerate(run_directories):
        if (run_directory / RESULT_FILE).exists():
            with read_json(run_directory / RESULT_FILE, "vpi compare") as result:
                if "error" not in result:
                    results[index] = result
    pending_runs = {index: run for index, run in enumerate(runs) if index not in results}
    print(f"{len(pending_runs)} runs to do. If interrupted: vpi compare --resume {shlex.quote(str(output_directory))}")
    new_results = workers.run_on_cluster(pending_runs, client) if client else workers.run_locally(pending_runs, jobs)
    for index, result in tqdm(new_results, total=len(runs), initial=len(results), unit="run", smoothing=0):
        if "error" in result:
            tqdm.write(f"Failed: {runs[index]}: {result['error']}")
        else:
            write_events(run_directories[index], runs[index], result)
        write_json(run_directories[index] / RESULT_FILE, result)
        results[index] = result
    return [(run, results[index]) for index, run in enumerate(runs)]
