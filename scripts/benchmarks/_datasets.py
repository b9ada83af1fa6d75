"""Datasets from controllers and from random policies, and the true returns of policies in their simulators."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from vpi_agents import VPI, Transitions
from vpi_agents.experiments.baselines import build_baseline, find_zoo_hyperparameters

GAMMA = 0.99
HORIZON = 500  # 0.7% of the discounted weight lies beyond it
EVALUATION_EPISODE_COUNT = 100
MAX_ACTION_REPEAT = 30


@dataclass(frozen=True)
class Controller:
    """`make_policy(env, seed)` returns a function from a batch of observations to their actions."""

    make_env: Callable[..., gym.Env]
    make_policy: Callable
    with_masks: bool = False


def make_rule_policy(env, seed):
    return lambda observations: [env.unwrapped.rule(observation) for observation in observations]


def make_cartpole_rule_policy(env, seed):
    return lambda observations: (observations @ [0.02, 0.1, 1.0, 0.3] > 0).astype(int)


@cache
def _train_briefly(seed):
    return VPI("RbfPolicy", "CartPole-v1", seed=seed).learn(400)


def make_partly_trained_policy(env, seed):
    return make_greedy_policy(_train_briefly(seed))


def make_greedy_policy(model):
    return lambda observations: model.predict(observations, deterministic=True)[0]


CONTROLLERS = {
    "thermostat": Controller(partial(gym.make, "vpi_envs/Thermostat-v0"), make_rule_policy),
    "battery": Controller(partial(gym.make, "vpi_envs/Battery-v0"), make_rule_policy),
    "inventory": Controller(partial(gym.make, "vpi_envs/Inventory-v0"), make_rule_policy),
    "cartpole-rule": Controller(partial(gym.make, "CartPole-v1"), make_cartpole_rule_policy),
    "cartpole-agent": Controller(partial(gym.make, "CartPole-v1"), make_partly_trained_policy),
}
OTHER_ACTION_CONTROLLERS = {
    "box-thermostat": Controller(partial(gym.make, "vpi_envs/Thermostat-v0", continuous=True), make_rule_policy),
    "heaters": Controller(partial(gym.make, "vpi_envs/Heaters-v0", rooms=3, coupling=0.5), make_rule_policy),
    "masked-battery": Controller(partial(gym.make, "vpi_envs/Battery-v0"), make_rule_policy, with_masks=True),
}


def make_epsilon_greedy_policy(policy, epsilon, controller, seed):
    """Return `act(observations, envs)`, which follows `policy` or acts randomly with probability `epsilon`."""
    rng = np.random.default_rng(seed)
    space = controller.make_env().action_space
    space.seed(seed)

    def sample_action(env):
        return space.sample(env.unwrapped.action_masks().astype(np.int8)) if controller.with_masks else space.sample()

    def act(observations, envs):
        actions = zip(policy(observations), envs, strict=True)
        return [sample_action(env) if rng.random() < epsilon else action for action, env in actions]

    return act


def collect_transitions(env, act, transition_count, seed, with_masks=False):
    transitions, masks = [], []
    observation = env.reset(seed=seed)[0]
    while len(transitions) < transition_count:
        if with_masks:
            masks.append(env.unwrapped.action_masks())
        action = act(observation[None], [env])[0]
        next_observation, reward, terminated, truncated, _ = env.step(action)
        transitions.append((observation, action, reward, next_observation, terminated, truncated))
        observation = env.reset()[0] if terminated or truncated else next_observation
    return Transitions(
        *map(np.array, zip(*transitions, strict=True)), extras={"action_masks": masks} if with_masks else {}
    )


def collect_random_transitions(env_id, seed, transition_count):
    """Collect random actions, each repeated for Zipf(1.5) steps and at most 30. Continuous actions are not repeated."""
    env, rng, pending_actions = gym.make(env_id), np.random.default_rng(seed), []
    env.action_space.seed(seed)
    max_repeat = MAX_ACTION_REPEAT if isinstance(env.action_space, gym.spaces.Discrete) else 1

    def act(observations, envs):
        if not pending_actions:
            pending_actions.extend([env.action_space.sample()] * min(rng.zipf(1.5), max_repeat))
        return [pending_actions.pop()]

    return collect_transitions(env, act, transition_count, seed)


def collect_dqn_transitions(env_id, seed, transition_count):
    """Collect the first `transition_count` transitions of a DQN run with the Zoo's hyperparameters."""
    hyperparameters = find_zoo_hyperparameters("dqn", gym.make(env_id))
    model = build_baseline("dqn", hyperparameters, lambda: gym.make(env_id), seed)
    buffer = model.learn(
        hyperparameters.timesteps, lambda local_variables, _: local_variables["self"].num_timesteps <= transition_count
    ).replay_buffer
    end_flags = (buffer.dones > buffer.timeouts, buffer.timeouts > 0)
    columns = (buffer.observations, buffer.actions[..., 0], buffer.rewards, buffer.next_observations, *end_flags)
    return Transitions(*(column[:transition_count, 0] for column in columns))


class PolicyReturns(NamedTuple):
    """A policy's Monte Carlo returns.

    episode_return: the mean undiscounted return within the task's time limit.
    value: the mean discounted return, with no time limit.
    values: (episodes,) each episode's discounted return.
    """

    episode_return: float
    value: float
    values: np.ndarray


def evaluate_policy(make_env, act, horizon=HORIZON, scale=1):
    """Return the `PolicyReturns` of `act`. `scale` multiplies the episode count, and determines the seeds."""
    time_limit = make_env().spec.max_episode_steps
    episode_indices = {make_env().unwrapped: episode for episode in range(scale * EVALUATION_EPISODE_COUNT)}
    active_observations = {env: env.reset(seed=scale * 10**6 + episode)[0] for env, episode in episode_indices.items()}
    rewards = np.zeros((len(episode_indices), max(horizon, time_limit)))
    for step in range(rewards.shape[1]):
        if not active_observations:
            break
        for env, action in zip(
            list(active_observations),
            act(np.array(list(active_observations.values())), active_observations),
            strict=True,
        ):
            active_observations[env], rewards[episode_indices[env], step], terminated, _, _ = env.step(action)
            if terminated:
                del active_observations[env]
    values = rewards @ GAMMA ** np.arange(rewards.shape[1])
    return PolicyReturns(rewards[:, :time_limit].sum() / len(episode_indices), values.mean(), values)
