"""Bounded continuous actions, as in a Box."""

from typing import Any

import numpy as np
from gymnasium import spaces

from .base import MAX_HEAD_COUNT, ActionSet

# Along each component, normalized to [-1, 1], the Q-value is a polynomial. The heads are its values at these nodes.
INTERPOLATION_NODES = np.linspace(-1, 1, 5)
NODE_VALUES_TO_COEFFICIENTS = np.linalg.inv(np.vander(INTERPOLATION_NODES, increasing=True))
# The candidates of the greedy step, sorted by magnitude so that a tie goes to the action nearest the midpoint.
ACTION_GRID = np.array(sorted(np.linspace(-1, 1, 201), key=abs))
COARSE_ACTION_GRID = np.linspace(-1, 1, 21)  # a maximum needs less resolution than its argmax
BOUNDS_TOLERANCE = 1e-6  # how far outside its bounds a logged action may lie, in half-ranges


def compute_interpolation_weights(points: np.ndarray) -> np.ndarray:
    """Return (..., nodes) the Lagrange interpolation weight of each node at each of the normalized `points` (...)."""
    return (points[..., None] ** np.arange(len(INTERPOLATION_NODES))) @ NODE_VALUES_TO_COEFFICIENTS


class ContinuousActions(ActionSet):
    """The actions of a bounded Box. Encoded actions keep the env's units.

    low, high, midpoint, half_range: (c,) the range of each component.
    grid: (c, g) the candidate values of each component in the greedy step.
    grid_weights, coarse_grid_weights: (c, g, nodes) the interpolation weights of the candidates in each grid.
    """

    is_continuous = True

    def __init__(self, space: spaces.Box) -> None:
        if not space.is_bounded():
            raise ValueError(
                f"action_space is unbounded ({space}): give the Box finite bounds, such as the largest useful action."
            )
        max_component_count = MAX_HEAD_COUNT // len(INTERPOLATION_NODES)
        if not 0 < space.low.size <= max_component_count:
            raise ValueError(
                f"action_space has {space.low.size} components: merge some, to have at most {max_component_count}."
            )
        super().__init__(space, np.full(space.low.size, len(INTERPOLATION_NODES)))
        self.low = space.low.ravel().astype(float)
        self.high = space.high.ravel().astype(float)
        self.midpoint = self.low / 2 + self.high / 2
        self.half_range = np.where(self.high > self.low, self.high / 2 - self.low / 2, 1.0)
        self.is_countable = space.dtype.kind != "f"
        self.grid = self._from_normalized(ACTION_GRID[:, None]).reshape(len(ACTION_GRID), -1).T.copy()
        self.grid_weights = compute_interpolation_weights(self.normalize(self.grid.T).T)
        self.coarse_grid_weights = compute_interpolation_weights(
            self.normalize(self._from_normalized(COARSE_ACTION_GRID[:, None])).T
        )

    def contains(self, actions: np.ndarray) -> np.ndarray:
        distances = np.abs(actions - self._project_to_space(actions))
        return (distances <= BOUNDS_TOLERANCE * self.half_range).all(axis=1)

    def encode(self, actions: np.ndarray) -> np.ndarray:
        env_actions = self._project_to_space(actions).astype(self.space.dtype)  # the bounds are exact in that dtype
        return env_actions.astype(float).reshape(-1, *self.encoded_shape)

    def decode(self, encoded_actions: np.ndarray) -> np.ndarray:
        return encoded_actions.astype(self.space.dtype).reshape(self._batch_shape)

    def select_greedy(self, head_values: np.ndarray, action_mask: np.ndarray | None = None) -> np.ndarray:
        node_values = self._group_by_component(head_values)
        relative_values = node_values - node_values[:, :1]  # exactly 0 where all heads are equal
        grid_indices = (relative_values.swapaxes(1, 2) @ self.grid_weights.swapaxes(1, 2)).argmax(axis=2)
        return self.grid[np.arange(self.n_components), grid_indices.T].reshape(-1, *self.encoded_shape)

    def compute_max_values(self, head_values: np.ndarray, action_mask: np.ndarray | None = None) -> np.ndarray:
        return (self.coarse_grid_weights @ self._group_by_component(head_values)).max(axis=1).mean(axis=0)

    def compute_values(self, head_values: np.ndarray, encoded_actions: np.ndarray) -> np.ndarray:
        coefficients = NODE_VALUES_TO_COEFFICIENTS @ self._group_by_component(head_values[:, : len(encoded_actions)])
        return np.polynomial.polynomial.polyval(
            self.normalize(encoded_actions).T, coefficients.swapaxes(0, 1), tensor=False
        ).mean(axis=0)

    def sample(self, rng: np.random.Generator, action_mask: np.ndarray | None = None) -> Any:
        return self._from_normalized(rng.uniform(-1, 1, (1, self.n_components)))[0]

    def sample_batch(
        self, rng: np.random.Generator, state_count: int, action_mask: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        margin = self.is_countable / 2  # so that rounding gives the bounds the same probability as other integers
        widths = self.high - self.low + 2 * margin
        samples = self.encode(self.low - margin + widths * rng.random((state_count, self.n_components)))
        return samples, np.full(state_count, np.prod(1 / widths[widths > 0]))

    def add_noise(self, encoded_actions: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return self._from_normalized(self.normalize(encoded_actions) + noise)

    def get_head_indices(self, encoded_actions: np.ndarray) -> np.ndarray:
        return (
            np.abs(self.normalize(encoded_actions)[..., None] - INTERPOLATION_NODES).argmin(axis=2) + self.head_offsets
        )

    def compute_head_weights(self, encoded_actions: np.ndarray) -> np.ndarray:
        return (
            compute_interpolation_weights(self.normalize(encoded_actions)).reshape(-1, self.n_heads) / self.n_components
        )

    @property
    def normalized_head_actions(self) -> np.ndarray:
        return np.tile(INTERPOLATION_NODES, self.n_components)

    def normalize(self, encoded_actions: np.ndarray) -> np.ndarray:
        return (encoded_actions.reshape(-1, self.n_components) - self.midpoint) / self.half_range

    def build_regressors(self, encoded_actions: np.ndarray, max_column_count: int) -> np.ndarray:
        return self.normalize(encoded_actions)

    def _group_by_component(self, head_values: np.ndarray) -> np.ndarray:
        """Reshape `head_values` (n_heads, n) to (c, nodes, n)."""
        return head_values.reshape(self.n_components, len(INTERPOLATION_NODES), -1)

    def _from_normalized(self, normalized_actions: np.ndarray) -> np.ndarray:
        return self.encode(self.midpoint + self.half_range * normalized_actions)

    def _project_to_space(self, actions: np.ndarray) -> np.ndarray:
        """Return (n, c) the elements of the space that are nearest to `actions` (n, c)."""
        return np.minimum(np.maximum(np.round(actions) if self.is_countable else actions, self.low), self.high)
