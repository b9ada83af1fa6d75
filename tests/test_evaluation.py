import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from vpi_agents.evaluation import Evaluator

BOX_SPACE = spaces.Box(0, 9, (1,))
SHARED_ARRAY = np.zeros(1, np.float32)


class EchoEnv(gym.Env):
    """Returns the observation `make_observation(seed)` for three steps, and the reward `make_reward(action)`."""

    action_space = spaces.Discrete(9)

    def __init__(self, space, make_observation, make_reward=float):
        self.observation_space, self.make_observation, self.make_reward = space, make_observation, make_reward

    def reset(self, *, seed=None, options=None):
        self.episode_seed, self.step_count = seed, 0
        return self.make_observation(seed), {}

    def step(self, action):
        self.step_count += 1
        return self.make_observation(self.episode_seed), self.make_reward(action), self.step_count == 3, False, {}


class EchoModel:
    """Uses `get_actions(batch)` as its actions, for a batch that must lie in the batched space."""

    def __init__(self, space, get_actions):
        self.space, self.get_actions = space, get_actions

    def get_vec_normalize_env(self):
        return None

    def predict(self, batch, deterministic):
        actions = self.get_actions(batch).astype(int)
        assert batch in gym.vector.utils.batch_space(self.space, len(actions))
        return actions, None


def write_to_shared_array(value):
    SHARED_ARRAY[0] = value
    return SHARED_ARRAY


@pytest.mark.parametrize(
    ("space", "make_observation", "get_actions"),
    [
        (BOX_SPACE, float, lambda batch: batch[:, 0]),
        (BOX_SPACE, write_to_shared_array, lambda batch: batch[:, 0]),
        (spaces.Discrete(9), lambda value: np.array([float(value)]), lambda batch: batch),
        (spaces.Dict(x=BOX_SPACE), lambda value: {"x": float(value)}, lambda batch: batch["x"][:, 0]),
        (
            spaces.Dict(outer=spaces.Tuple([spaces.Discrete(2), spaces.Dict(x=BOX_SPACE)])),
            lambda value: {"outer": [1, {"x": write_to_shared_array(value)}]},
            lambda batch: batch["outer"][1]["x"][:, 0],
        ),
    ],
    ids=["bare float", "reused array", "category as an array", "bare float in a Dict", "nested"],
)
def test_observations_are_converted_to_the_declared_shape_and_dtype(space, make_observation, get_actions):
    episodes = Evaluator(lambda: EchoEnv(space, make_observation), pool_size=2).run_episodes(
        EchoModel(space, get_actions), [1, 2, 5]
    )
    assert episodes.returns.tolist() == [3, 6, 15] and episodes.lengths.tolist() == [3, 3, 3]


@pytest.mark.parametrize("make_reward", [int, np.float32, np.array, lambda action: np.array([action])])
def test_a_reward_may_be_an_array_of_one_element(make_reward):
    evaluator = Evaluator(lambda: EchoEnv(BOX_SPACE, float, make_reward))
    assert evaluator.run_episodes(EchoModel(BOX_SPACE, lambda batch: batch[:, 0]), [2]).returns.tolist() == [6]


@pytest.mark.parametrize("is_registered", [True, False])
def test_a_time_limit_above_the_default_cap_is_kept(is_registered):
    def make_env():
        env = gym.make("CliffWalking-v1")
        return gym.wrappers.TimeLimit(env if is_registered else type(env.unwrapped)(), 2100)

    evaluator = Evaluator(make_env, pool_size=1)
    assert evaluator.run_episodes(EchoModel(spaces.Discrete(48), np.zeros_like), [0]).lengths.tolist() == [2100]
    assert evaluator.capped_episode_count == 0
