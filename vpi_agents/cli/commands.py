"""The handler of each subcommand. Each imports only the modules that it needs."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .values import parse_observation, parse_variant

if TYPE_CHECKING:
    from ..experiments.tasks import Task, TaskOptions

DEFAULT_TRAINING_TIMESTEPS = 10_000
OPTIONS_ALLOWED_WITH_RESUME = {"resume", "env", "wrapper", "timesteps", "no_progress"}
RESERVED_SETTING_NAMES = {"env", "policy", "seed", "tensorboard_log", "observation_space", "action_space"}


def handle_train(options: Namespace, get_default: Callable[[str], Any]) -> None:
    """Run `vpi train` with the parsed `options`. `get_default` returns the default value of an option."""
    if options.resume:
        _resume_training(options, get_default)
        return
    if not options.env:
        raise ValueError("train needs a task: add --env, as in --env CartPole-v1.")
    from ..experiments.training import TrainingConfig, start_training

    config = TrainingConfig(
        task=_build_task(options, options.env),
        algo=options.algo,
        policy=options.policy,
        seed=options.seed,
        settings=_collect_settings(options),
        total_timesteps=options.timesteps or DEFAULT_TRAINING_TIMESTEPS,
        n_envs=options.n_envs,
        episode_cap=options.episode_cap,
    )
    start_training(config, options.logs, progress_bar=not options.no_progress)


def _resume_training(options: Namespace, get_default: Callable[[str], Any]) -> None:
    specified_names = {name for name, value in vars(options).items() if value != get_default(name)}
    if disallowed_names := specified_names - OPTIONS_ALLOWED_WITH_RESUME:
        raise ValueError(f"--resume uses the saved settings: remove --{min(disallowed_names).replace('_', '-')}.")
    from ..experiments.training import resume_training

    resume_training(
        Path(options.resume), _get_task_options(options), options.timesteps, progress_bar=not options.no_progress
    )


def handle_fit(options: Namespace) -> None:
    """Run `vpi fit` with the parsed `options`."""
    from ..data.tables import TableOptions
    from ..experiments.fitting import fit_dataset

    task_options = _get_task_options(options)
    fit_dataset(
        source=options.data,
        table_options={name: value for name in vars(TableOptions()) if (value := getattr(options, name)) is not None},
        task=task_options.apply_to_task(None) if any(task_options) else None,
        agent=options.model or (options.algo, options.policy),
        settings=_collect_settings(options) | {"seed": options.seed},
        log_directory=options.logs,
        allow_unproved=options.allow_unproved,
    )


def handle_explain(options: Namespace) -> None:
    """Run `vpi explain` with the parsed `options`."""
    from ..experiments.run_directories import BUFFER_FILE, find_model_path
    from ..explaining import explain_file

    model_path = find_model_path(options.run_directory, options.best)
    task = None if options.observation else _find_explanation_task(options)
    explanation = explain_file(model_path, task and task.make, options.max_rules, options.run_directory / BUFFER_FILE)
    if options.observation:
        policy = explanation.policy
        observation = policy.coder.encode_features(parse_observation(options.observation, policy.coder.given_names))
        print(explanation.explain_policy_input(policy.build_input(observation, False, episode_start=True)))
        return
    image_path = model_path.with_name("explanation.png")
    explanation.figure(*options.axes).savefig(image_path, dpi=150)
    print(f"{explanation}\n\nValue and policy: {image_path}")


def _find_explanation_task(options: Namespace) -> Task | None:
    """Return the task on which to evaluate the rules, or None if no option gives one and the saved one is unusable."""
    from ..experiments.run_directories import SETTINGS_FILE, read_task_and_episode_cap

    task_options = _get_task_options(options)
    has_settings_file = (options.run_directory / SETTINGS_FILE).is_file()
    saved_task = read_task_and_episode_cap(options.run_directory)[0] if has_settings_file else None
    try:
        task = task_options.apply_to_task(saved_task)
        task.make().close()
        return task
    except ValueError:
        if any(task_options):
            raise
        return None


def handle_export(options: Namespace) -> None:
    """Run `vpi export` with the parsed `options`."""
    from ..experiments.run_directories import find_model_path
    from ..export import export_onnx
    from ..policy.policy import Policy

    if not options.output.endswith(".onnx"):
        raise ValueError(f"Cannot export to {options.output}, since ONNX is the only format: end the name in .onnx.")
    export_onnx(Policy.load(find_model_path(options.run_directory, options.best)), options.output)
    print(f"Wrote {options.output}")


def handle_evaluate(options: Namespace) -> None:
    """Run `vpi evaluate` with the parsed `options`."""
    from ..experiments.evaluating import evaluate_run

    evaluate_run(
        options.run_directory,
        _get_task_options(options),
        use_best=options.best,
        episode_count=options.episodes,
        seed=options.seed,
        render=options.render,
        video_file=options.video,
    )


def handle_compare(options: Namespace) -> int:
    """Run `vpi compare` with the parsed `options`. Return the exit status, which is 1 if any run failed."""
    from ..experiments.comparison import DEFAULT_TASKS, compare
    from ..experiments.race import ALGORITHMS, BenchmarkConfig, Entrant

    has_wrappers = options.noise_inputs or options.action_levels or options.wrapper
    has_task_options = has_wrappers or options.env_kwargs or options.threshold is not None
    if options.resume and has_task_options and not options.env:
        raise ValueError(
            f"--resume {options.resume} has options that change the task, but no --env: "
            "repeat the original command, with --resume added."
        )
    env_ids = options.env or (DEFAULT_TASKS if has_task_options else ())
    tasks = [_build_task(options, env_id, options.threshold) for env_id in env_ids]
    entrants = [Entrant(*parse_variant(text, ALGORITHMS), label=text) for text in options.algo or ()]
    forwarded_names = {*BenchmarkConfig.get_names(), "jobs", "cluster", "resume", "logs"}
    compare_kwargs = {name: value for name, value in vars(options).items() if name in forwarded_names}
    return 1 if compare(tasks or None, entrants or None, **compare_kwargs).failures else 0


def _build_task(options: Namespace, env_id: str, threshold: float | None = None) -> Task:
    from ..experiments.tasks import Task

    return Task(
        env_id,
        options.noise_inputs,
        options.noise_autocorrelation,
        options.action_levels,
        threshold,
        env_kwargs=dict(options.env_kwargs),
        wrappers=options.wrapper,
    )


def _get_task_options(options: Namespace) -> TaskOptions:
    from ..experiments.tasks import TaskOptions

    return TaskOptions(options.env, dict(options.env_kwargs), options.wrapper)


def _collect_settings(options: Namespace) -> dict[str, Any]:
    settings = dict(options.set)
    if options.preset:
        settings["preset"] = options.preset
    if reserved_names := RESERVED_SETTING_NAMES & set(settings):
        raise ValueError(f"--set does not accept {min(reserved_names)}: use --env, --policy, --seed or --logs.")
    return settings
