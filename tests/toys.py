"""Small environments with known answers."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class TableMDP(gym.Env):
    """A random MDP with transition probabilities `P` (states, actions, states) and mean rewards `R` (states, actions).

    observation_type: "category" to observe the state's index plus `start`, or "box" for a point in the plane.
    """

    def __init__(
        self,
        seed=0,
        state_count=6,
        action_count=3,
        stochastic=True,
        observation_type="category",
        terminal=False,
        start=0,
    ):
        rng = np.random.default_rng(seed)
        if stochastic:
            self.P = rng.dirichlet(np.full(state_count, 0.4), (state_count, action_count))
        else:
            self.P = np.eye(state_count)[rng.integers(state_count, size=(state_count, action_count))]
        self.R, self.noise = rng.uniform(0, 1, (state_count, action_count)), 0.1 * stochastic
        self.is_terminal = (rng.random((state_count, action_count)) < 0.2) & terminal
        self.points, self.start = rng.normal(size=(state_count, 2)).astype(np.float32), start
        self.action_space = spaces.Discrete(action_count, start=start)
        box_space = spaces.Box(-np.inf, np.inf, (2,))
        self.observation_space = (
            spaces.Discrete(state_count, start=start) if observation_type == "category" else box_space
        )

    def list_observations(self):
        return self.points if self.observation_space.shape else np.arange(len(self.P)) + self.start

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.step_count = self.np_random.integers(len(self.P)), 0
        return self.list_observations()[self.state], {}

    def step(self, action):
        assert self.action_space.contains(action)
        state_action = self.state, action - self.start
        self.state = min(np.searchsorted(self.P[state_action].cumsum(), self.np_random.random()), len(self.P) - 1)
        self.step_count += 1
        reward = self.R[state_action] + self.noise * self.np_random.normal()
        return (
            self.list_observations()[self.state],
            reward,
            bool(self.is_terminal[state_action]),
            self.step_count >= 25,
            {},
        )

    def compute_exact_q(self, gamma, policy=None):
        q = np.zeros_like(self.R)
        for _ in range(2000):
            values = q.max(axis=1) if policy is None else q[np.arange(len(q)), policy]
            q = self.R + gamma * ~self.is_terminal * (self.P @ values)
        return q


class OneState(gym.Env):
    """A single state with a constant `reward`. Episodes are truncated after 10 steps."""

    def __init__(self, reward=1.0, terminates=False, actions=2, space=None):
        self.observation_space, self.action_space = space or spaces.Box(0, 1, (1,)), spaces.Discrete(actions)
        self.reward, self.terminates, self.step_count = reward, terminates, 0
        self.observation = np.zeros(self.observation_space.shape, self.observation_space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.observation, {}

    def step(self, action):
        self.step_count += 1
        return self.observation, self.reward, self.terminates, self.step_count >= 10, {}


class Guess(gym.Env):
    """A contextual bandit over any `space`: the action `answer(observation)` has reward 1, and the other has 0."""

    def __init__(self, space, answer):
        self.observation_space, self.action_space, self.answer = space, spaces.Discrete(2), answer

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.observation = self.observation_space.sample()
        return self.observation, {}

    def step(self, action):
        return self.observation, float(action == self.answer(self.observation)), True, False, {}


class Counter(gym.Env):
    """Observes (`name`, the step within the episode). Episodes are truncated after `length` steps."""

    def __init__(self, name=0, length=7):
        self.observation_space, self.action_space = spaces.Box(0, 1000, (2,)), spaces.Discrete(2)
        self.name, self.length, self.step_count = name, length, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.array([self.name, 0], np.float32), {}

    def step(self, action):
        self.step_count += 1
        return np.array([self.name, self.step_count], np.float32), 1.0, False, self.step_count >= self.length, {}


def make_transformed_env(env_id, transform_observation, bound=np.inf):
    env = gym.make(env_id)
    shape = np.shape(transform_observation(env.reset(seed=0)[0]))
    space = spaces.Box(-bound, bound, shape, np.float64)
    return gym.wrappers.TransformObservation(
        env, lambda observation: np.asarray(transform_observation(observation), float), space
    )


def compute_mean_return(model, make_env, episodes=10):
    from vpi_agents.evaluation import Evaluator

    return Evaluator(make_env, pool_size=episodes).run_episodes(model, range(10**6, 10**6 + episodes))[0].mean()


def sample_observations(env_id="CartPole-v1", observation_count=200):
    env = gym.make(env_id)
    env.action_space.seed(0)
    observations = [env.reset(seed=0)[0]]
    while len(observations) < observation_count:
        observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
        observations.append(env.reset()[0] if terminated or truncated else observation)
    return np.array(observations)


def collect_random_transitions(env, transition_count, max_action_repeat=1):
    """Return the columns of `transition_count` random transitions in `env`.

    Each action is repeated for a Zipf(1.5) number of steps, at most `max_action_repeat`.
    """
    rng, transitions, remaining_repeats, observation = np.random.default_rng(0), [], 0, env.reset(seed=0)[0]
    while len(transitions) < transition_count:
        if not remaining_repeats:
            action, remaining_repeats = int(rng.integers(env.action_space.n)), min(rng.zipf(1.5), max_action_repeat)
        next_observation, reward, terminated, truncated, _ = env.step(action)
        transitions.append((observation, action, reward, next_observation, terminated, truncated))
        observation, remaining_repeats = (
            (env.reset()[0], 0) if terminated or truncated else (next_observation, remaining_repeats - 1)
        )
    names = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated")
    return dict(zip(names, map(np.array, zip(*transitions, strict=True)), strict=True))
