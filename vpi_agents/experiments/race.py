"""One benchmark run: trains and evaluates an `Entrant` on a task with one seed, in any worker process."""

import copy
import importlib
import math
import os
import re
import tempfile
import traceback
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import KVWriter, Logger

from ..agents import AGENTS, BatchAgent
from ..agents.callbacks import to_primitive
from ..evaluation import Evaluator, RandomPolicy, supports_masks
from ..policy.policy import Policy
from ..sparse import dantzig_selector
from ..validation import Settings, make_setting
from .baselines import (
    BASELINES,
    build_baseline,
    find_zoo_hyperparameters,
    has_action_masks,
    load_baseline_class,
    wrap_for_sb3,
)
from .run_directories import find_model_path
from .saved_keys import SavedKeys
from .tasks import Task, load_object
from .timed_evaluation import TIMING_KEYS, TimedEvalCallback

ALGORITHMS = (*AGENTS, *BASELINES)
MAX_CURVE_POINTS = 500
DEFAULT_AGENT_TIMESTEPS = 15_000
ENTRANT_KEYS = SavedKeys("algo settings label")
BENCHMARK_CONFIG_KEYS = SavedKeys("seeds first_seed timesteps agent_timesteps stop_when_solved episode_cap score_best")


@dataclass(frozen=True)
class Entrant:
    """An algorithm or a fixed policy in a comparison.

    algo: an algorithm's name, or a fixed policy: "random", a function of the observation or its `module:function`,
        a model, or the path of a saved model.
    settings: keyword arguments of the algorithm's constructor. For VPI and ODDS-TD they may include `policy`.
    label: the name in results, instead of the generated one.
    """

    algo: Any
    settings: Mapping[str, Any] = field(default_factory=dict)
    label: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.algo, os.PathLike):
            object.__setattr__(self, "algo", os.fspath(self.algo))
        if self.is_trainable:
            return
        if not _is_fixed_policy(self.algo):
            raise ValueError(
                f"Unknown algorithm {self.algo!r}: use {', '.join(ALGORITHMS)}, random, "
                "your own module:function, or the path of a saved model."
            )
        if self.settings:
            raise ValueError(f"settings is {dict(self.settings)!r}, but {self.name} is a fixed policy: remove them.")
        object.__setattr__(self, "label", self.name)
        if isinstance(self.algo, BatchAgent):  # a worker needs neither its env nor its replay buffer
            object.__setattr__(self, "algo", copy.copy(self.algo.policy))

    @property
    def name(self) -> str:
        """`label`, or else a name generated from `algo` and `settings`."""
        if self.label:
            return self.label
        if not isinstance(self.algo, str):
            return getattr(self.algo, "__name__", f"trained {type(self.algo).__name__}").strip("<>")
        return ":".join([self.algo, *(f"{key}={value}" for key, value in self.settings.items())])

    @property
    def is_trainable(self) -> bool:
        """Whether `algo` names a learning algorithm, not a fixed policy."""
        return isinstance(self.algo, str) and self.algo in ALGORITHMS

    @property
    def is_baseline(self) -> bool:
        """Whether `algo` names one of SB3's algorithms."""
        return self.is_trainable and self.algo in BASELINES

    def supports_task(self, task: Task) -> bool:
        """Return False if this is a baseline that does not support the action space or masks of `task`."""
        if not self.is_baseline:
            return True
        with closing(task.make()) as env:
            return BASELINES[self.algo].supports_env(env)

    def load_fixed_policy(self, env: gym.Env, seed: int) -> Any:
        """Return the fixed policy in a form that an `Evaluator` can run in `env`. `seed` seeds the random policy."""
        policy = self.algo
        if self.algo == "random":
            policy = RandomPolicy(env.action_space, seed)
        elif is_function_reference(self.algo):
            policy = load_object(self.algo)
            if isinstance(policy, str) or not _is_fixed_policy(policy):
                raise ValueError(f"{self.algo} is {policy!r}: name a function from an observation to an action.")
        elif isinstance(self.algo, str):
            policy = Policy.load(find_model_path(self.algo, use_best=False) if os.path.isdir(self.algo) else self.algo)
        if isinstance(policy, Policy):
            policy.check_spaces(env)
        return policy


def is_function_reference(algo: Any) -> bool:
    """Return whether `algo` is a string of the form `module:function`."""
    return isinstance(algo, str) and re.fullmatch(r"[\w.]+:[\w.]+", algo) is not None


def _is_fixed_policy(algo: Any) -> bool:
    if not isinstance(algo, str):
        return callable(algo) or hasattr(algo, "predict")
    return algo == "random" or is_function_reference(algo) or os.path.exists(algo) or os.path.isfile(f"{algo}.zip")


@dataclass(frozen=True)
class BenchmarkConfig(Settings):
    """The options that all runs of a comparison share. The field names are keyword arguments of `compare`.

    seeds, first_seed: the number of consecutive seeds, and the first of them.
    timesteps: the step at which every run stops.
    agent_timesteps: the training budget of VPI and ODDS-TD, if `timesteps` is not lower.
    stop_when_solved: whether a baseline stops once it has solved the task. It does not apply to VPI and ODDS-TD.
    episode_cap: the maximum length of an evaluation episode.
    score_best: whether to also evaluate each run's best policy, as `best_return`.
    """

    seeds: int = make_setting(3, 1, 10_000)
    first_seed: int = make_setting(0, 0, 2**31)
    timesteps: int | None = make_setting(None, 1)
    agent_timesteps: int | None = make_setting(None, 1)
    stop_when_solved: bool = False
    episode_cap: int | None = make_setting(None, 1)
    score_best: bool = False

    @property
    def agent_budget(self) -> int:
        """The number of training steps of VPI and ODDS-TD."""
        return min(filter(None, (self.agent_timesteps, self.timesteps)), default=DEFAULT_AGENT_TIMESTEPS)


class ConfiguredModel(NamedTuple):
    """An untrained model, the length of its schedules, and its settings as JSON values."""

    model: BaseAlgorithm
    timesteps: int
    settings: dict[str, Any]


@dataclass(frozen=True)
class BenchmarkRun:
    """One combination of task, entrant and seed."""

    task: Task
    entrant: Entrant
    seed: int
    config: BenchmarkConfig

    def __str__(self) -> str:
        return f"{self.entrant.name} on {self.task.name}, seed {self.seed}"

    def make_env(self, for_evaluation: bool = False) -> gym.Env:
        """Return a new training env, or an evaluation env if `for_evaluation`, adapted to the entrant."""
        env = self.task.make_evaluation_env() if for_evaluation else self.task.make()
        return wrap_for_sb3(env) if self.entrant.is_baseline else env

    def build_model(self) -> ConfiguredModel:
        """Return the untrained model of a trainable entrant, with its training budget and settings."""
        return self._build_baseline() if self.entrant.is_baseline else self._build_agent()

    def _build_agent(self) -> ConfiguredModel:
        settings = dict(self.entrant.settings)
        policy = settings.pop("policy", "rbf")
        agent = AGENTS[self.entrant.algo](policy, self.make_env(), seed=self.seed, **settings)
        return ConfiguredModel(agent, self.config.agent_budget, agent.describe())

    def _build_baseline(self) -> ConfiguredModel:
        with self.task.make() as env:
            zoo_entry = find_zoo_hyperparameters(BASELINES[self.entrant.algo].zoo_name, env)
        model = build_baseline(self.entrant.algo, zoo_entry, self.make_env, self.seed, **self.entrant.settings)
        timesteps = zoo_entry.timesteps if zoo_entry.is_tuned else max(zoo_entry.timesteps, self.config.timesteps or 0)
        settings = {
            "algorithm": type(model).__name__,
            "seed": self.seed,
            "n_envs": zoo_entry.n_envs,
            "tuned": zoo_entry.is_tuned,
            "normalize": zoo_entry.normalize,
            **zoo_entry.model_kwargs,
            **self.entrant.settings,
        }
        return ConfiguredModel(model, timesteps, {name: to_primitive(value) for name, value in settings.items()})


class InMemoryScalarWriter(KVWriter):
    """Stores logged scalars in memory, so that a worker needs no access to the output directory."""

    def __init__(self) -> None:
        self.curves: dict[str, list[tuple[int, float]]] = {}

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        for tag, value in key_values.items():
            if isinstance(value, int | float | np.number) and "tensorboard" not in (key_excluded[tag] or ()):
                self.curves.setdefault(tag, []).append((step, float(value)))

    def subsample_curves(self) -> dict[str, list[tuple[int, float]]]:
        """Return at most MAX_CURVE_POINTS evenly spaced (step, value) pairs for each tag, including the last pair."""
        strides = {tag: len(points) // MAX_CURVE_POINTS + 1 for tag, points in self.curves.items()}
        return {tag: self.curves[tag][::-stride][::-1] for tag, stride in strides.items()}

    def close(self) -> None:
        pass


def run_benchmark(run: BenchmarkRun, stop_when_solved: bool = False) -> dict[str, Any]:
    """Train and evaluate `run` on one thread, and return the content of its result.json.

    stop_when_solved: whether VPI and ODDS-TD stop once they have solved the task, for benchmarks that need no final
        policy. Baselines follow `run.config` instead.

    The result has the keys of TIMING_KEYS, `settings`, `curves` and `saw_masks`, or `error` and `traceback` on failure.
    """
    original_thread_count = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        with closing(Evaluator(lambda: run.make_env(for_evaluation=True), run.config.episode_cap)) as evaluator:
            if run.entrant.is_trainable:
                return _train_entrant(run, evaluator, stop_when_solved)
            return _evaluate_fixed_policy(run, evaluator)
    except (Exception, SystemExit) as error:  # the other runs must continue
        return {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
    finally:
        torch.set_num_threads(original_thread_count)


def _evaluate_fixed_policy(run: BenchmarkRun, evaluator: Evaluator) -> dict[str, Any]:
    """Evaluate on the same episodes as the final policies of the trainable entrants."""
    policy = run.entrant.load_fixed_policy(evaluator.envs[0], run.seed)
    callback = TimedEvalCallback(evaluator, run.task.get_reward_threshold(), run.seed, episode_count=run.task.episodes)
    timing = callback.evaluate_final_policy(policy)
    used_masks = supports_masks(policy) if has_action_masks(evaluator.envs[0]) and not callable(policy) else None
    return TIMING_KEYS.encode_fields(timing) | {"settings": {}, "curves": {}, "saw_masks": used_masks}


def _train_entrant(run: BenchmarkRun, evaluator: Evaluator, stop_when_solved: bool) -> dict[str, Any]:
    _load_lazy_imports(run.entrant.algo)
    model, timesteps, settings = run.build_model()
    scalar_writer = InMemoryScalarWriter()
    model.set_logger(Logger(tempfile.gettempdir(), [scalar_writer]))
    callback = TimedEvalCallback(
        evaluator,
        run.task.get_reward_threshold(),
        run.seed,
        # VPI and ODDS-TD have no schedules, so `timesteps` is already limited, and they must end with a fit.
        max_timesteps=(run.config.timesteps or math.inf) if run.entrant.is_baseline else math.inf,
        stop_when_solved=run.config.stop_when_solved if run.entrant.is_baseline else stop_when_solved,
        episode_count=run.task.episodes,
        score_best=run.config.score_best,
    )
    timing = callback.train_and_evaluate(model, timesteps)
    assert model.env is not None
    model.env.close()
    return TIMING_KEYS.encode_fields(timing) | {
        "settings": settings,
        "curves": scalar_writer.subsample_curves(),
        "saw_masks": supports_masks(model) if has_action_masks(evaluator.envs[0]) else None,
    }


@cache
def _load_lazy_imports(algo: str) -> None:
    """Import the modules that `algo` loads on first use, so that the measured CPU time excludes them."""
    if algo in BASELINES:
        load_baseline_class(algo)
    importlib.import_module("torch._dynamo" if algo in BASELINES else "sklearn.tree")
    if algo == "odds-td":
        dantzig_selector(np.eye(2), [1.0, 2.0], 0.5)
