"""Observation spaces, episode boundaries, vectorized envs and SB3's wrappers."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from toys import Counter, Guess, OneState, TableMDP, compute_mean_return, make_transformed_env, sample_observations
from vpi_agents import VPI, Policy

CARTPOLE = "CartPole-v1"


def make_counter_vec_env(env_count):
    return DummyVecEnv([lambda index=index: Counter(index) for index in range(env_count)])


@pytest.mark.filterwarnings("ignore:.*observation space")
def test_q_values_are_independent_of_observation_space_bounds(Agent):
    bounds = (5.0, np.inf, 3.4e38, 1e-3)
    values = [
        Agent("RbfPolicy", make_transformed_env(CARTPOLE, np.copy, bound), seed=0)
        .learn(400)
        .q_values(sample_observations())
        for bound in bounds
    ]
    assert np.ptp(values[0]) > 0 and not np.ptp(values, axis=0).any()


def test_trajectories_do_not_span_resets_or_envs(Agent):
    data = Agent("RbfPolicy", make_counter_vec_env(3), seed=0).learn(60).replay_buffer.get_transitions()
    np.testing.assert_array_equal(data.next_observations, data.observations + np.array([0, 1]))
    assert not data.terminated.any() and (data.next_observations[:, 1] == 7).sum() == 6
    assert data.has_successor.sum() == 60 - 9  # three episodes in each of three envs


def test_trajectories_do_not_span_the_ring_buffer_boundary_or_learn_calls(Agent):
    # All states are equal, so only the recorded boundaries can separate trajectories.
    env = gym.wrappers.TimeLimit(OneState(), 10)
    model = Agent("RbfPolicy", env, seed=0, buffer_size=8).learn(7).learn(4)
    assert model.replay_buffer.get_transitions().has_successor.tolist() == [True, True, True, False] * 2


def test_discrete_spaces_with_a_nonzero_start_give_the_optimal_policy(Agent):
    env = TableMDP(0, stochastic=False, start=-1)
    model = Agent("RbfPolicy", env, gamma=0.9, seed=0).learn(1000)
    actions = model.predict(env.list_observations(), deterministic=True)[0]
    np.testing.assert_array_equal(actions, env.compute_exact_q(0.9).argmax(axis=1) - 1)


UNIT_BOX = spaces.Box(-1, 1, (1,))
SPACES_AND_OPTIMAL_POLICIES = {
    "dict": (spaces.Dict(kind=spaces.Discrete(6), x=UNIT_BOX), lambda obs: (obs["kind"] % 2) ^ (obs["x"][0] > 0)),
    "tuple": (spaces.Tuple([spaces.Discrete(5), UNIT_BOX]), lambda obs: obs[0] % 2),
    "multi_discrete": (spaces.MultiDiscrete([3, 4], start=[-1, 2]), lambda obs: obs.sum() % 2),
    "multi_binary": (spaces.MultiBinary(3), lambda obs: obs[0] ^ obs[2]),
    "many_bits": (spaces.MultiBinary(40), lambda obs: obs[7]),
    "discrete": (spaces.Discrete(30), lambda obs: obs % 2),
    "matrix": (spaces.Box(-1, 1, (2, 2)), lambda obs: obs[1, 0] > 0),
    "scalar": (spaces.Box(-1, 1, ()), lambda obs: obs > 0),
}


@pytest.mark.parametrize("name", SPACES_AND_OPTIMAL_POLICIES)
def test_each_observation_space_is_learned_and_restored(Agent, name, tmp_path):
    Agent("RbfPolicy", Guess(*SPACES_AND_OPTIMAL_POLICIES[name]), seed=0).learn(1200).save(tmp_path / "model")
    model, (space, optimal_policy) = Agent.load(tmp_path / "model"), SPACES_AND_OPTIMAL_POLICIES[name]
    assert model.observation_space == space
    assert compute_mean_return(model, lambda: Guess(copy.deepcopy(space), optimal_policy), 100) >= 0.93
    assert model.action_space.contains(model.predict(space.sample())[0])


def test_frame_stack_stores_consecutive_frames_and_is_learned(Agent):
    env = VecFrameStack(make_vec_env(CARTPOLE, 2, seed=0), 2)
    model = Agent("RbfPolicy", env, seed=0).learn(1500)
    data = model.replay_buffer.get_transitions()
    np.testing.assert_array_equal(data.next_observations[:, :4], data.observations[:, 4:])
    assert evaluate_policy(model, env, 2)[0] > 60


def test_vec_normalize_statistics_do_not_affect_the_fit(Agent, tmp_path):
    env = VecNormalize(make_vec_env(CARTPOLE, seed=0))
    # A single fit with ridge=1.0: a smaller ridge or more fits would amplify the rounding error of unnormalizing.
    model = Agent("RbfPolicy", env, seed=0, learning_starts=600, ridge=1.0).learn(600)
    reference = Agent("RbfPolicy", make_vec_env(CARTPOLE, seed=0), seed=0, learning_starts=600, ridge=1.0).learn(600)
    np.testing.assert_allclose(
        model.q_values(env.normalize_obs(sample_observations())), reference.q_values(sample_observations()), atol=0.05
    )
    model.save(tmp_path / "model")
    for loaded in (Agent.load(tmp_path / "model"), Agent.load(tmp_path / "model", env)):
        observations = env.normalize_obs(sample_observations())
        np.testing.assert_array_equal(model.q_values(observations), loaded.q_values(observations))
    np.testing.assert_allclose(
        Policy.load(tmp_path / "model").q_values(sample_observations()),
        reference.q_values(sample_observations()),
        atol=0.05,
    )


def test_vec_normalize_supports_a_subset_of_dict_keys():
    env = VecNormalize(DummyVecEnv([lambda: Guess(*SPACES_AND_OPTIMAL_POLICIES["dict"])]), norm_obs_keys=["x"])
    model, raw_observations = (
        VPI("RbfPolicy", env, seed=0).learn(300),
        {"kind": np.array([1, 4]), "x": np.array([[0.5], [-0.3]])},
    )
    raw_policy = model.policy.without_normalisation()
    np.testing.assert_allclose(
        model.q_values(env.normalize_obs(raw_observations)), raw_policy.q_values(raw_observations), atol=1e-5
    )


def test_evaluating_and_predicting_leave_training_bit_identical(Agent):
    def predict_and_draw_random_number(callback_locals, _):
        callback_locals["self"].predict(callback_locals["new_obs"])
        return np.random.random() < 2  # always True, and advances the global RNG

    reference = Agent("RbfPolicy", CARTPOLE, seed=3).learn(500)
    evaluated = Agent("RbfPolicy", CARTPOLE, seed=3)
    evaluated.learn(500, EvalCallback(make_vec_env(CARTPOLE), eval_freq=100, n_eval_episodes=1, deterministic=False))
    for model in (evaluated, Agent("RbfPolicy", CARTPOLE, seed=3).learn(500, predict_and_draw_random_number)):
        np.testing.assert_array_equal(model.q_values(sample_observations()), reference.q_values(sample_observations()))
    assert (
        Agent("RbfPolicy", CARTPOLE, seed=4).learn(500).q_values(sample_observations())
        != reference.q_values(sample_observations())
    ).any()


def test_resuming_with_a_different_env_count_keeps_all_transitions(Agent, tmp_path):
    original = Agent("RbfPolicy", make_counter_vec_env(3), seed=0).learn(60)
    original.save(tmp_path / "model")
    original.save_replay_buffer(tmp_path / "buffer")
    resumed = Agent.load(tmp_path / "model", make_counter_vec_env(2))
    resumed.load_replay_buffer(tmp_path / "buffer")
    before, after = original.experience(), resumed.learn(20, reset_num_timesteps=False).experience()
    assert len(after) == resumed.num_timesteps == 80
    np.testing.assert_array_equal(after.observations[:60], before.observations)
    np.testing.assert_array_equal(after.has_successor[:60], before.has_successor)


@pytest.mark.parametrize(
    ("policy", "make_env", "message"),
    [
        ("RbfPolicy", lambda: OneState(space=spaces.Box(0, 255, (84, 84, 3), np.uint8)), "image.*CnnPolicy"),
        ("RbfPolicy", lambda: gym.make_vec(CARTPOLE, 2), "VectorEnv.*make_vec_env"),
        ("MlpPolicy", lambda: CARTPOLE, "MlpPolicy.*RbfPolicy"),
        ("RbfPolicy", lambda: VecFrameStack(VecNormalize(make_vec_env(CARTPOLE)), 2), "outermost"),
    ],
)
def test_unsupported_policy_or_env_raises_an_error_that_names_the_fix(Agent, policy, make_env, message):
    with pytest.raises(ValueError, match=message):
        Agent(policy, make_env())
