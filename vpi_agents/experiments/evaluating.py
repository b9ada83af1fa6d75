"""`vpi evaluate`: loads the model of a run directory, and evaluates, renders or records it."""

import importlib.util
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium as gym

from ..agents import AGENTS, BatchAgent
from ..evaluation import DEFAULT_POOL_SIZE, Evaluator
from ..extras import make_missing_extra_error
from ..policy.checkpoints import open_model
from .run_directories import find_model_path, read_task_and_episode_cap
from .tasks import DEFAULT_EVALUATION_EPISODES, Task, TaskOptions

DEFAULT_RENDERED_EPISODES = 3
EVALUATION_SEED_OFFSET = 10**9  # far from any training seed


def evaluate_run(
    run_directory: Path,
    task_options: TaskOptions,
    use_best: bool,
    episode_count: int | None,
    seed: int,
    render: bool,
    video_file: str | None,
) -> None:
    """Print the mean return of the model in `run_directory`.

    task_options: overrides of the saved task.
    use_best: whether to load the best model instead of the last.
    episode_count: by default 100, or 3 if `render`.
    seed: selects the episodes.
    render: whether to show the episodes in a window.
    video_file: where to record one episode; "" for video.mp4 in `run_directory`, or None for no video.
    """
    saved_task, episode_cap = read_task_and_episode_cap(run_directory)
    task = task_options.apply_to_task(saved_task)
    model = load_agent(find_model_path(run_directory, use_best))
    with task.make() as env:
        model.set_env(env)  # raises if the spaces differ from the model's
        render_modes = env.metadata.get("render_modes", ())
    if render:
        _validate_render_mode(task, render_modes, "human", ["pygame"])
    if video_file is not None:
        _validate_render_mode(task, render_modes, "rgb_array", ["moviepy", "pygame"])

    episode_count = episode_count or (DEFAULT_RENDERED_EPISODES if render else DEFAULT_EVALUATION_EPISODES)
    env_kwargs = {"render_mode": "human"} if render else {}
    pool_size = 1 if render else min(DEFAULT_POOL_SIZE, episode_count)
    with closing(Evaluator(lambda: task.make(**env_kwargs), episode_cap, pool_size)) as evaluator:
        print(
            f"{'Best' if use_best else 'Last'} model on {task.name}:",
            evaluate_and_describe(model, evaluator, task, episode_count, seed),
        )
    if video_file is not None:
        video_path = Path(video_file or run_directory / "video.mp4")
        _record_video(model, task, episode_cap, seed, video_path)
        print(f"Video: {video_path}")


def load_agent(path: Path, **overrides: Any) -> BatchAgent:
    """Load the model file at `path` with the class of its saved algorithm. `overrides` replace saved settings."""
    with open_model(path) as model_file:
        algorithm = model_file.read_algorithm()
    return AGENTS.get(algorithm, AGENTS["vpi"]).load(path, **overrides)


def evaluate_and_describe(model: BatchAgent, evaluator: Evaluator, task: Task, episode_count: int, seed: int) -> str:
    """Run the greedy policy of `model` in `evaluator` for `episode_count` episodes, which `seed` selects.

    Return one line with the mean return, and whether it reaches the threshold of `task`.
    """
    first_seed = 2 * EVALUATION_SEED_OFFSET + seed * episode_count
    earlier_truncated_count = evaluator.capped_episode_count
    returns = evaluator.run_episodes(model, range(first_seed, first_seed + episode_count)).returns
    line = f"mean return {returns.mean():.6g} +/- {returns.std():.3g} over {episode_count} episodes"
    if (threshold := task.get_reward_threshold()) is not None:
        line += f" ({'solved' if returns.mean() >= threshold else 'not solved'}; the threshold is {threshold:g})"
    if truncated_count := evaluator.capped_episode_count - earlier_truncated_count:
        line += f"; {truncated_count} were truncated at {evaluator.episode_cap:,} steps (see --episode-cap)"
    return line


def _validate_render_mode(task: Task, supported_modes: Sequence[str], mode: str, required_modules: list[str]) -> None:
    if mode not in supported_modes:
        raise ValueError(f"{task.name} has no render mode {mode!r}: add it to the env, or omit --render and --video.")
    if not all(importlib.util.find_spec(module) for module in required_modules):
        raise make_missing_extra_error("Rendering needs an extra", "render")


def _record_video(model: BatchAgent, task: Task, episode_cap: int | None, seed: int, path: Path) -> None:
    from moviepy import ImageSequenceClip

    if path.suffix not in (".mp4", ".webm"):
        raise ValueError(f"--video {path.name} has an unsupported extension: use .mp4 or .webm.")
    env = gym.wrappers.RenderCollection(task.make(render_mode="rgb_array"))
    Evaluator(lambda: env, episode_cap, 1).run_episodes(model, [seed])
    path.parent.mkdir(parents=True, exist_ok=True)
    clip = ImageSequenceClip(env.render(), fps=env.metadata.get("render_fps") or 30)
    clip.write_videofile(str(path.resolve()), logger=None)
    env.close()
