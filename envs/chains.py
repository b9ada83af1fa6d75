"""Random walks on a line, small enough to solve exactly."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

CLEAN_FEATURE_COUNT = 6  # a constant and five Gaussians
PERTURBATION_BATCH_SIZE = 500


class ChainWalk(gym.Env):
    """Move left (0) or right (1) along a chain of `n_states`. A move is reversed with probability `slip`.

    A step from either end state has reward 1. Episodes start in a uniform state and never terminate. `transition` is
    (states, 2, states) and `reward` is (states,).
    """

    def __init__(self, n_states: int = 20, slip: float = 0.1) -> None:
        self.observation_space: spaces.Space = spaces.Discrete(n_states)
        self.action_space = spaces.Discrete(2)
        states = np.arange(n_states)
        self.reward = np.isin(states, [0, n_states - 1]).astype(float)
        self.transition = np.zeros((n_states, 2, n_states))
        for action, direction in enumerate((-1, 1)):
            self.transition[states, action, np.clip(states + direction, 0, n_states - 1)] += 1 - slip
            self.transition[states, action, np.clip(states - direction, 0, n_states - 1)] += slip
        self.state = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(len(self.reward)))
        return self._get_observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward = float(self.reward[self.state])
        self.state = int(self.np_random.choice(len(self.reward), p=self.transition[self.state, action]))
        return self._get_observation(), reward, False, False, {}

    def compute_optimal_actions(self) -> np.ndarray:
        """Return (states,) the action that moves toward the nearer end."""
        return (np.arange(len(self.reward)) >= len(self.reward) / 2).astype(int)

    def exact_values(self, gamma: float = 0.9) -> np.ndarray:
        """Return (states,) the values of the optimal policy with the discount `gamma`."""
        transition_matrix = self.transition[np.arange(len(self.reward)), self.compute_optimal_actions()]
        return np.linalg.solve(np.eye(len(transition_matrix)) - gamma * transition_matrix, self.reward)

    def _get_observation(self) -> Any:
        return self.state


class CorruptedChain(ChainWalk):
    """`ChainWalk`, observed as a constant, five Gaussians and `n_noise` independent standard normal features.

    `clean_features` is (states, 6): the informative part of each state's observation.
    """

    def __init__(self, n_noise: int = 300, n_states: int = 20, slip: float = 0.1) -> None:
        super().__init__(n_states, slip)
        distances = np.arange(n_states)[:, None] - np.linspace(0, n_states - 1, CLEAN_FEATURE_COUNT - 1)
        self.clean_features = np.c_[np.ones(n_states), np.exp(-0.5 * (distances / 3) ** 2)]
        self.n_noise = n_noise
        self.observation_space = spaces.Box(-np.inf, np.inf, (CLEAN_FEATURE_COUNT + n_noise,), np.float64)

    def sample(self, n: int, seed: int | None = None) -> dict[str, np.ndarray]:
        """Return `n` independent transitions of the optimal policy from uniform states, sampled with `seed`.

        The keys are the field names of `Transitions`.
        """
        rng = np.random.default_rng(seed)
        states = rng.integers(len(self.reward), size=n)
        actions = self.compute_optimal_actions()[states]
        next_states = rng.multinomial(1, self.transition[states, actions]).argmax(axis=1)
        return {
            "observations": self._sample_features(states, rng),
            "actions": actions,
            "rewards": self.reward[states],
            "next_observations": self._sample_features(next_states, rng),
            "terminated": np.zeros(n, bool),
            "truncated": np.ones(n, bool),
        }

    def value_error(self, value_function: Any, gamma: float = 0.9) -> float:
        """Return the root mean squared error of `value_function` at the discount `gamma`, averaged over the noise.

        value_function: maps observations (n, d) to values (n,), and must be linear.
        """
        clean_observations = np.c_[self.clean_features, np.zeros((len(self.reward), self.n_noise))]
        predicted_values = value_function(clean_observations)
        feature_count = clean_observations.shape[1]
        # Adding 1 to a noise feature changes the value by its weight. Batches bound the memory use.
        perturbed_batches = (
            clean_observations[0] + np.eye(min(PERTURBATION_BATCH_SIZE, feature_count - start), feature_count, start)
            for start in range(CLEAN_FEATURE_COUNT, feature_count, PERTURBATION_BATCH_SIZE)
        )
        noise_weights = np.concatenate([np.zeros(0), *map(value_function, perturbed_batches)]) - predicted_values[0]
        squared_bias = np.mean((predicted_values - self.exact_values(gamma)) ** 2)
        return float(np.sqrt(squared_bias + noise_weights @ noise_weights))

    def _sample_features(self, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return np.c_[self.clean_features[states], rng.standard_normal((len(states), self.n_noise))]

    def _get_observation(self) -> np.ndarray:
        return self._sample_features(np.array([self.state]), self.np_random)[0]
