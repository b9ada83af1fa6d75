"""A task: an environment id or factory, with the wrappers that the CLI offers."""

import ast
import difflib
import importlib
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import gymnasium as gym

import vpi_envs

from ..extras import make_missing_extra_error
from ..validation import validate_number
from .saved_keys import SavedKeys

DEFAULT_EVALUATION_EPISODES = 100
MAX_EVALUATION_EPISODES = 5_000  # keeps the episode seeds of consecutive run seeds disjoint
TRUSTED_WRAPPER_MODULES = ("gymnasium.wrappers", "vpi_envs")  # the package imports these in any case
TASK_KEYS = SavedKeys(
    "env noise_inputs noise_autocorrelation action_levels threshold label episodes scoring_wrapper env_kwargs wrappers"
)


@dataclass(frozen=True)
class Task:
    """An environment to train on, and the criterion for solving it.

    env: a Gymnasium id, `module:Id`, or a function that returns a new environment.
    noise_inputs, noise_autocorrelation: arguments of `NoisyInputs`; noise_inputs=0 omits the wrapper.
    action_levels: the argument of `GridActions`; 0 omits the wrapper.
    threshold: the mean return that counts as solved. It overrides the registered `reward_threshold`.
    label: the name in results, instead of the generated one.
    episodes: the number of episodes that confirm a solution and evaluate the final policy in a comparison.
    scoring_wrapper: wraps a comparison's evaluation envs, but not its training envs.
    env_kwargs: keyword arguments of the env's constructor.
    wrappers: functions that wrap an env, or their `module:Name`. The first is innermost.
    """

    env: str | Callable[[], gym.Env]
    noise_inputs: int = 0
    noise_autocorrelation: float = 0.0
    action_levels: int = 0
    threshold: float | None = None
    label: str | None = None
    episodes: int = DEFAULT_EVALUATION_EPISODES
    scoring_wrapper: Callable[[gym.Env], gym.Env] | None = None
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[str | Callable[[gym.Env], gym.Env]] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.env, str) and not callable(self.env):
            raise ValueError(f"env is {self.env!r}: pass a Gymnasium id, or a function that returns a new env.")
        if self.noise_autocorrelation and not self.noise_inputs:
            raise ValueError(
                f"noise_autocorrelation={self.noise_autocorrelation} has no effect with noise_inputs=0: "
                "add --noise-inputs N."
            )
        object.__setattr__(
            self, "episodes", validate_number("episodes", self.episodes, int, 1, MAX_EVALUATION_EPISODES)
        )

    @property
    def name(self) -> str:
        """`label`, or else the env's name followed by its arguments and wrappers."""
        if self.label:
            return self.label
        name = self.env if isinstance(self.env, str) else getattr(self.env, "__name__", "custom")
        if self.env_kwargs:
            name += f"({','.join(f'{key}={value}' for key, value in self.env_kwargs.items())})"
        for wrapper in self.wrappers:
            name += "+" + (
                wrapper.rpartition(":")[2] if isinstance(wrapper, str) else getattr(wrapper, "__name__", "wrapper")
            )
        if self.noise_inputs:
            name += f"+{self.noise_inputs}noise"
        if self.noise_autocorrelation:
            name += f"{self.noise_autocorrelation:g}"
        if self.action_levels:
            name += f"+{self.action_levels}levels"
        return name

    def make(self, **kwargs: Any) -> gym.Env:
        """Return a new, wrapped environment. `kwargs` are passed to `gymnasium.make`."""
        try:
            if isinstance(self.env, str):
                env = gym.make(_resolve_env_id(self.env), **{**self.env_kwargs, **kwargs})
            else:
                env = self.env(**self.env_kwargs)
        except TypeError as error:
            unknown_keys = [key for key in self.env_kwargs if f"unexpected keyword argument {key!r}" in str(error)]
            if not unknown_keys:
                raise
            raise ValueError(f"{self.env} takes no argument {unknown_keys[0]!r}: check --env-kwargs.") from error
        except gym.error.DependencyNotInstalled as error:
            if "box2d" not in str(error).lower():
                raise
            raise make_missing_extra_error(f"{self.name} needs Box2D, which is built with swig", "box2d") from error
        for wrapper in self.wrappers:
            env = (load_object(wrapper) if isinstance(wrapper, str) else wrapper)(env)
            if not isinstance(env, gym.Env):
                raise ValueError(f"The wrapper {wrapper} returned {env!r}: it must take an env and return an env.")
        if self.action_levels:
            env = vpi_envs.GridActions(env, self.action_levels)
        if self.noise_inputs:
            env = vpi_envs.NoisyInputs(env, self.noise_inputs, self.noise_autocorrelation)
        return env

    def make_evaluation_env(self) -> gym.Env:
        """Return a new environment, wrapped in `scoring_wrapper` if there is one."""
        return self.scoring_wrapper(self.make()) if self.scoring_wrapper else self.make()

    def get_reward_threshold(self) -> float | None:
        """Return the mean return that counts as solved, or None if the task has none."""
        if self.threshold is not None:
            return self.threshold
        with self.make() as env:
            spec = env.unwrapped.spec
        return spec.reward_threshold if spec else None

    def to_saved(self) -> dict[str, Any]:
        """Return the task as JSON values. `env_kwargs` are saved as Python literals, since JSON has no tuples."""
        literals = {key: _format_stable_repr(value) for key, value in self.env_kwargs.items()}
        return to_json_value(TASK_KEYS.encode_fields(replace(self, env_kwargs=literals)))

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> Task:
        """Return the task that `to_saved` wrote as `saved`.

        A file contains no code and is not trusted, so pass the result to `TaskOptions.apply_to_task` before `make`.
        """
        env_kwargs = {key: _parse_literal(text) for key, text in saved.get("env_kwargs", {}).items()}
        return cls(**TASK_KEYS.decode_fields({**saved, "scoring_wrapper": None, "env_kwargs": env_kwargs}))


class TaskOptions(NamedTuple):
    """The command-line options that override the task saved in a run directory."""

    env: str | None = None
    env_kwargs: Mapping[str, Any] | None = None
    wrappers: Sequence[str] = ()

    def apply_to_task(self, saved_task: Task | None) -> Task:
        """Return `saved_task` with these options applied. Any name that causes an import must come from the options."""
        if saved_task is None:
            if self.env is None:
                raise ValueError("No env is given or saved, as after `vpi fit` on logged data alone: add --env.")
            saved_task = Task(self.env)
        if not self.env and (not isinstance(saved_task.env, str) or ":" in saved_task.env):
            raise ValueError(
                f"The run directory names the env {saved_task.env!r}, which needs an import. "
                "If you trust that module, pass it with --env."
            )
        if not self.wrappers and not all(map(_is_trusted_wrapper, saved_task.wrappers)):
            raise ValueError(
                f"The run directory names the wrappers {' '.join(map(str, saved_task.wrappers))}, "
                "which need an import. If you trust their modules, pass them with --wrapper."
            )
        return replace(
            saved_task,
            env=self.env or saved_task.env,
            env_kwargs={**saved_task.env_kwargs, **(self.env_kwargs or {})},
            wrappers=self.wrappers or saved_task.wrappers,
        )


def load_object(name: str) -> Any:
    """Import and return the object whose `name` is given as `module:Name`."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"Cannot find {name!r} ({error}): write module:Name, and run from the module's directory."
        ) from error


def to_json_value(value: Any) -> Any:
    """Convert `value` to JSON types. Any other object becomes a string that is the same in every process."""
    if isinstance(value, Mapping):
        return {key: to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if value is None or isinstance(value, int | float | str):
        return value
    return f"function:{value.__qualname__}" if hasattr(value, "__qualname__") else _format_stable_repr(value)


def _format_stable_repr(value: Any) -> str:
    """Return repr(value) without memory addresses."""
    return re.sub(r" at 0x\w+", "", repr(value))


def _parse_literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except SyntaxError, ValueError:
        return text  # the repr of a custom object: a comparison does not resume until that object is passed again


def _is_trusted_wrapper(name: Any) -> bool:
    module_name, _, attribute = str(name).partition(":")
    if module_name not in TRUSTED_WRAPPER_MODULES:
        return False
    wrapper_class = vars(importlib.import_module(module_name)).get(attribute)
    return isinstance(wrapper_class, type) and issubclass(wrapper_class, gym.Wrapper)


def _resolve_env_id(env_id: str) -> str:
    """Import the module in a `module:` prefix of `env_id`, and return the registered id that follows it."""
    module_name, _, name = env_id.rpartition(":")
    if module_name:
        try:
            importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            raise ValueError(
                f"Cannot import {module_name!r} ({error}): run from the module's directory, or install it."
            ) from error
    if name in gym.registry or any(spec.id == f"{name}-v{spec.version}" for spec in gym.registry.values()):
        return name
    close_matches = difflib.get_close_matches(name, gym.registry, n=3)
    hint = f"Did you mean {' or '.join(close_matches)}? " if close_matches else ""
    raise ValueError(f"No environment is registered as {name!r}. {hint}For a custom env, write module:Id.")
