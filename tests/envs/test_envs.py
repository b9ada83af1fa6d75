import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from toys import Guess
from vpi_envs import ChainWalk, CorruptedChain, GridActions, NoisyInputs, PuddleWorld

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("env_id", [name for name in gym.registry if name.startswith("vpi_envs/")])
def test_registered_tasks_pass_the_env_checker(env_id):
    check_env(gym.make(env_id), skip_render_check=True)


@pytest.mark.parametrize("env_id", ["Acrobot-v1", "FrozenLake-v1", "Blackjack-v1", "Pendulum-v1", None])
def test_wrappers_pass_the_env_checker(env_id):
    env = gym.make(env_id) if env_id else Guess(gym.spaces.Dict(x=gym.spaces.Discrete(2)), len)
    check_env(NoisyInputs(GridActions(env) if env_id == "Pendulum-v1" else env, 3, 0.5), skip_render_check=True)


@pytest.mark.parametrize("autocorrelation", [0.0, 0.9])
def test_noise_has_the_specified_statistics_and_preserves_the_trajectory(autocorrelation):
    envs = gym.make("MountainCar-v0"), NoisyInputs(gym.make("MountainCar-v0"), 300, autocorrelation)
    clean, noisy = (np.array([env.reset(seed=1)[0]] + [env.step(2)[0] for _ in range(199)]) for env in envs)
    np.testing.assert_array_equal(noisy[:, :2], clean)
    assert noisy[:, 2:].var() == pytest.approx(1, abs=0.06)
    assert np.mean(noisy[1:, 2:] * noisy[:-1, 2:]) == pytest.approx(autocorrelation, abs=0.06)


def test_noisy_ids_inherit_the_threshold_and_time_limit():
    env = gym.make("vpi_envs/NoisyCartPole-v0")
    assert (env.observation_space.shape, env.spec.reward_threshold, env.spec.max_episode_steps) == ((104,), 475, 500)


def test_grid_actions_span_the_box():
    env = gym.make("Pendulum-v1")
    assert [GridActions(env, 5).action(index).item() for index in range(5)] == [-2, -1, 0, 1, 2]
    env.action_space = gym.spaces.Box(np.float32([0, -1]), np.float32([1, 3]))
    assert GridActions(env, 2).grid.tolist() == [[0, -1], [0, 3], [1, -1], [1, 3]]
    with pytest.raises(ValueError, match="at most 1024"):
        GridActions(env, 100)


def test_chain_exact_values_match_value_iteration():
    chain, values = ChainWalk(), np.zeros(20)
    for _ in range(300):
        values = chain.reward + 0.9 * (chain.transition @ values).max(axis=1)
    np.testing.assert_allclose(chain.exact_values(0.9), values)
    assert CorruptedChain().value_error(lambda x: np.zeros(len(x))) == pytest.approx(5.77, abs=0.005)


@pytest.mark.parametrize(
    ("position", "reward", "terminated"),
    [((0.15, 0.75), -41, False), ((0.45, 0.2), -1, False), ((0.92, 0.95), -1, True)],
)
def test_puddle_world_reward_and_termination(position, reward, terminated):
    env = PuddleWorld(noise=0)
    env.reset(seed=0)
    env.position = np.array(position)
    assert env.step(1)[1:3] == (pytest.approx(reward), terminated)
