"""`vpi train`: writes a run directory with events, settings, the last and the best model, and the replay buffer."""

import math
import os
import re
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, ProgressBarCallback
from stable_baselines3.common.logger import HumanOutputFormat, KVWriter, Logger, TensorBoardOutputFormat

from ..agents import AGENTS, BatchAgent, ExplainCallback
from ..agents.environments import CopyingVecEnv
from ..evaluation import EpisodeResults, Evaluator
from ..policy.checkpoints import read_buffer
from ..validation import validate_number
from .evaluating import EVALUATION_SEED_OFFSET, evaluate_and_describe, load_agent
from .run_directories import (
    BEST_MODEL_FILE,
    BUFFER_FILE,
    LAST_MODEL_FILE,
    SETTINGS_FILE,
    create_run_directory,
    format_tensorboard_command,
    read_json,
    write_json,
)
from .saved_keys import SavedKeys
from .tasks import DEFAULT_EVALUATION_EPISODES, Task, TaskOptions

CHECKPOINT_COUNT = 25
CHECKPOINT_EVALUATION_EPISODES = 10
MAX_TRAINING_ENVS = 4096
TRAINING_CONFIG_KEYS = SavedKeys("task algo policy seed settings n_envs episode_cap", timesteps="total_timesteps")


@dataclass(frozen=True)
class TrainingConfig:
    """The arguments of `vpi train`, which are saved in settings.json.

    algo, policy, seed, settings: the agent's name and the arguments of its constructor.
    total_timesteps: the step count at which training ends, including the steps before a resume.
    episode_cap: the maximum length of an evaluation episode, or None for the default.
    """

    task: Task
    algo: str
    policy: str
    seed: int
    settings: dict[str, Any]
    total_timesteps: int
    n_envs: int
    episode_cap: int | None

    def __post_init__(self) -> None:
        validate_number("n_envs", self.n_envs, int, 1, MAX_TRAINING_ENVS)


class EvalCheckpointCallback(BaseCallback):
    """Evaluates the model with `evaluator` and saves it in `run_directory`, at equal intervals of `total_timesteps`.

    Inside `handle_signals`, SIGINT and SIGTERM stop training between two steps.
    """

    model: BatchAgent

    def __init__(self, evaluator: Evaluator, run_directory: Path, total_timesteps: int) -> None:
        super().__init__()
        self.evaluator = evaluator
        self.run_directory = run_directory
        self.total_timesteps = total_timesteps
        self.best_mean_return = -math.inf
        self.is_interrupted = False
        self._last_checkpoint_index = 0

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Defer the first SIGINT or SIGTERM to the next step. A second interrupts at once, in case the env hangs."""

        def handle_signal(*_: Any) -> None:
            if self.is_interrupted:
                raise KeyboardInterrupt
            self.is_interrupted = True

        original_handlers = {number: signal.signal(number, handle_signal) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in original_handlers.items():
                signal.signal(number, handler)

    def _on_training_start(self) -> None:
        self._last_checkpoint_index = self.num_timesteps * CHECKPOINT_COUNT // self.total_timesteps
        if (best_path := self.run_directory / BEST_MODEL_FILE).exists():
            self.best_mean_return = float(self._run_episodes(load_agent(best_path)).returns.mean())

    def _on_step(self) -> bool:
        checkpoint_index = self.num_timesteps * CHECKPOINT_COUNT // self.total_timesteps
        if checkpoint_index > self._last_checkpoint_index and self.num_timesteps < self.total_timesteps:
            self._last_checkpoint_index = checkpoint_index
            self._evaluate_and_save()
        return not self.is_interrupted

    def _on_training_end(self) -> None:
        if self.model.num_timesteps >= self.total_timesteps:  # the last fit comes after the last step
            self._evaluate_and_save()

    def _evaluate_and_save(self) -> None:
        returns, lengths = self._run_episodes(self.model)
        self.logger.record("eval/mean_reward", float(returns.mean()))
        self.logger.record("eval/mean_ep_length", float(lengths.mean()))
        self.logger.dump(self.num_timesteps)
        self.model.save(self.run_directory / LAST_MODEL_FILE)
        if returns.mean() >= self.best_mean_return:
            self.best_mean_return = float(returns.mean())
            self.model.save(self.run_directory / BEST_MODEL_FILE, exclude=["experience"])

    def _run_episodes(self, model: BatchAgent) -> EpisodeResults:
        return self.evaluator.run_episodes(
            model, range(EVALUATION_SEED_OFFSET, EVALUATION_SEED_OFFSET + CHECKPOINT_EVALUATION_EPISODES)
        )


def start_training(config: TrainingConfig, log_directory: str | os.PathLike, progress_bar: bool) -> None:
    """Train a new agent as `config` specifies, in a new run directory under `log_directory`.

    progress_bar: whether to show one.
    """
    vec_env = CopyingVecEnv([config.task.make] * config.n_envs)
    model = AGENTS[config.algo](config.policy, vec_env, seed=config.seed, **config.settings)
    task_name = re.sub(r"^[\w.]+:", "", config.task.name)
    _train_model(model, config, create_run_directory(log_directory, f"{task_name}_{config.algo}"), progress_bar)


def resume_training(
    run_directory: Path, task_options: TaskOptions, total_timesteps: int | None, progress_bar: bool
) -> None:
    """Continue training from the last checkpoint in `run_directory`.

    task_options: the env and the wrappers, if they need an import.
    total_timesteps: a new total, or None for the saved one.
    progress_bar: whether to show one.
    """
    config = _read_training_config(run_directory)
    if task_options.wrappers and list(task_options.wrappers) != list(config.task.wrappers):
        raise ValueError(
            f"--wrapper is {' '.join(task_options.wrappers)}, but a resumed run keeps its wrappers: "
            f"pass {' '.join(map(str, config.task.wrappers)) or 'none'}."
        )
    config = replace(
        config, task=task_options.apply_to_task(config.task), total_timesteps=total_timesteps or config.total_timesteps
    )
    model = load_agent(run_directory / LAST_MODEL_FILE)
    if model.num_timesteps >= config.total_timesteps:
        raise ValueError(
            f"{run_directory} has already trained for {model.num_timesteps:,} steps, and the total is "
            f"{config.total_timesteps:,}: pass a larger --timesteps to continue."
        )
    if (run_directory / BUFFER_FILE).exists():
        _load_legacy_transitions(model, run_directory)
    vec_env = CopyingVecEnv([config.task.make] * config.n_envs)
    vec_env.seed(config.seed + model.num_timesteps)
    model.set_env(vec_env)
    _train_model(model, config, run_directory, progress_bar)


def _load_legacy_transitions(model: BatchAgent, run_directory: Path) -> None:
    """Load the transitions that older formats saved only in BUFFER_FILE, and not in the model's sidecar file.

    In format 3, a killed run also has its latest transitions in new_rows/*.zip, each with the id of the buffer that
    it extends.
    """
    saved_buffer = read_buffer(run_directory / BUFFER_FILE)
    saved_count = len(saved_buffer.transitions)
    if saved_count > len(model.replay_buffer) or (saved_count and (run_directory / "new_rows").exists()):
        model.load_replay_buffer(run_directory / BUFFER_FILE)
        for path in sorted(run_directory.glob("new_rows/*.zip")):
            if (increment := read_buffer(path)).checkpoint_id == saved_buffer.checkpoint_id:
                model.replay_buffer.extend(increment.transitions)


def _read_training_config(run_directory: Path) -> TrainingConfig:
    with read_json(run_directory / SETTINGS_FILE, "vpi train") as saved:
        if "data" not in saved:
            values = {key: saved[key] for key in TRAINING_CONFIG_KEYS.attribute_by_key} | {
                "task": Task.from_saved(saved["task"]),
                "timesteps": int(saved["timesteps"]),
                "n_envs": int(saved["n_envs"]),
            }
            return TrainingConfig(**TRAINING_CONFIG_KEYS.decode_fields(values))
    raise ValueError(
        f"{run_directory} was written by `vpi fit`, so it has no training to resume: start a run with "
        f"`vpi train --env ID`, or in Python load its {LAST_MODEL_FILE} with an env and call learn()."
    )


def _train_model(model: BatchAgent, config: TrainingConfig, run_directory: Path, progress_bar: bool) -> None:
    """Train `model` and print its return. The model and the replay buffer are saved even after an exception."""
    remaining_steps = config.total_timesteps - model.num_timesteps
    evaluator = Evaluator(config.task.make, config.episode_cap, CHECKPOINT_EVALUATION_EPISODES)
    write_json(
        run_directory / SETTINGS_FILE,
        TRAINING_CONFIG_KEYS.encode_fields(config) | {"task": config.task.to_saved(), "resolved": model.describe()},
    )
    output_formats: list[KVWriter] = [TensorBoardOutputFormat(str(run_directory))]
    if model.verbose:
        output_formats.append(HumanOutputFormat(sys.stdout))
    model.set_logger(Logger(str(run_directory), output_formats))
    checkpoint_callback = EvalCheckpointCallback(evaluator, run_directory, config.total_timesteps)
    progress_bars = [ProgressBarCallback()] if progress_bar else []
    model.save(run_directory / LAST_MODEL_FILE)
    if (run_directory / BUFFER_FILE).exists():  # it would become stale, since checkpoints update only the sidecar file
        model.save_replay_buffer(run_directory / BUFFER_FILE)  # backs it up if it has transitions that the model lacks
        (run_directory / BUFFER_FILE).unlink()
    with checkpoint_callback.handle_signals():
        print(
            f"Training {config.algo} on {config.task.name} for {remaining_steps:,} steps, into {run_directory}",
            flush=True,
        )
        try:
            model.learn(
                remaining_steps, [checkpoint_callback, ExplainCallback(), *progress_bars], reset_num_timesteps=False
            )
        finally:
            model.save(run_directory / LAST_MODEL_FILE)
            model.save_replay_buffer(run_directory / BUFFER_FILE)
            model.logger.close()
            for bar in progress_bars:  # after an exception it would stay open, with the cursor hidden
                bar.on_training_end()
            if model.num_timesteps < config.total_timesteps:
                print(
                    f"Saved at step {model.num_timesteps:,}. "
                    f"To continue: vpi train --resume {shlex.quote(str(run_directory))}"
                )
    if checkpoint_callback.is_interrupted:
        raise KeyboardInterrupt
    print(
        f"Last model: {evaluate_and_describe(model, evaluator, config.task, DEFAULT_EVALUATION_EPISODES, seed=0)}\n"
        f"Best evaluation during training: {checkpoint_callback.best_mean_return:.6g}, "
        f"saved as {run_directory / BEST_MODEL_FILE}\n"
        f"Curves: {format_tensorboard_command(run_directory.parent)}"
    )
    evaluator.close()
    assert model.env is not None
    model.env.close()
