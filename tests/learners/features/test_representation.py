"""The type and the relevance of each feature are inferred from the data."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from toys import Guess, collect_random_transitions, compute_mean_return
from vpi_agents import VPI
from vpi_agents.dictionaries.scaling import FeatureRelevance
from vpi_agents.learners.features.representation import compute_feature_weights
from vpi_envs import Clock, RandomCategories


def test_feature_weights_retain_a_few_unselected_features_and_include_newly_selected_ones():
    def compute_weights(importances, passed_count):
        return compute_feature_weights(FeatureRelevance(importances, np.arange(30) < passed_count, np.ones(30, bool)))

    assert (compute_weights(np.zeros(30), 28) > 0).all()
    assert compute_weights(np.zeros(30), 2).tolist() == [0.5, 0.5] + [0] * 28
    assert compute_weights(np.r_[0.5, 0.5, np.zeros(28)], 3)[2] == pytest.approx(1 / 3)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_timestamp_feature_has_zero_relevance(dtype):
    def make_env(time_offset=0):
        env = Clock(gym.make("CartPole-v1"), dtype)
        env.now += time_offset
        return env

    model = VPI("RbfPolicy", make_env(), seed=0).learn(2000)
    assert model.explain().relevance[4] == 0
    assert compute_mean_return(model, lambda: make_env(86_400)) == compute_mean_return(model, make_env)


@pytest.mark.parametrize("feature_count", [1, 5])
def test_random_categorical_features_have_zero_relevance(feature_count):
    model = VPI("RbfPolicy", RandomCategories(gym.make("MountainCar-v0"), feature_count), seed=0).learn(2000)
    assert model.explain().relevance[2:].sum() == 0


def test_irrelevant_step_counter_has_zero_relevance():
    model = VPI("RbfPolicy", gym.wrappers.TimeAwareObservation(gym.make("vpi_envs/Inventory-v0")), seed=0).learn(2000)
    assert model.explain().relevance[2] == 0


def test_random_categorical_features_add_no_tabular_states():
    model = VPI("RbfPolicy", RandomCategories(gym.make("FrozenLake-v1"), 2), seed=0).learn(3000)
    assert model.policy.q.tabular_pair_count == 11 * 4


def test_position_and_goal_features_are_selected_among_noise_features():
    model = VPI("RbfPolicy", gym.make("vpi_envs/Goal-v0", noise=20), seed=0).learn(6000)
    relevance = model.explain().relevance
    assert relevance[:4].min() > 0.1 and relevance[4:].sum() < 0.05


@pytest.mark.parametrize(
    ("space", "optimal_policy"),
    [
        (spaces.MultiBinary(32), lambda bits: bits[5] ^ bits[17]),
        (spaces.Box(-1, 1, (32,)), lambda x: x[5] * x[17] > 0),
        (spaces.MultiDiscrete([30] * 12), lambda categories: categories[3] ** 2 % 7 % 2),
    ],
    ids=["xor of binary features", "product of continuous features", "one categorical feature"],
)
def test_features_without_a_linear_effect_are_learned(space, optimal_policy):
    model = VPI("RbfPolicy", Guess(space, optimal_policy), seed=0).learn(4000)
    assert compute_mean_return(model, lambda: Guess(space, optimal_policy), 200) > 0.88


def test_low_dimensional_state_retains_a_feature_that_fails_screening():
    space = spaces.Box(-1, 1, (2,))
    model = VPI("RbfPolicy", Guess(space, lambda x: x[0] > 0.5 * np.cos(2 * np.pi * x[1])), seed=0).learn(2500)
    assert model.policy.q.relevance.passed_screening.tolist() == [True, False] and model.explain().relevance[1] > 0.05


def test_excluded_feature_is_selected_once_it_becomes_relevant():
    def collect_transitions(coefficient):
        env = Guess(spaces.Box(-1, 1, (20,)), lambda x: x[0] + coefficient * x[1] > 0)
        return collect_random_transitions(env, 1500)

    model = VPI("RbfPolicy", Guess(spaces.Box(-1, 1, (20,)), None), seed=0)
    assert model.fit(collect_transitions(0)).explain().relevance[1] == 0
    assert model.fit(collect_transitions(3)).explain().relevance[1] > 0.1


@pytest.mark.parametrize("space_type", ["multidiscrete", "dict"])
@pytest.mark.slow
def test_ordinal_integer_features_are_treated_as_continuous(space_type):
    def make_env():
        return gym.make("vpi_envs/Inventory-v0", declared=space_type)

    model = VPI("RbfPolicy", make_env(), seed=0).learn(5000)
    assert not model.policy.q.tabular_pair_count
    assert compute_mean_return(model, make_env, 20) > -900  # random policy: -3,266


@pytest.mark.parametrize(("env_id", "transition_count"), [("FrozenLake-v1", 3000), ("Taxi-v4", 6000)])
def test_q_values_are_invariant_to_a_permutation_of_state_ids(env_id, transition_count):
    space = gym.make(env_id).observation_space
    q_values = []
    for state_ids in (np.arange(space.n), np.random.default_rng(0).permutation(space.n)):
        env = gym.wrappers.TransformObservation(gym.make(env_id), state_ids.__getitem__, space)
        model = VPI("RbfPolicy", env, seed=0).fit(collect_random_transitions(env, transition_count))
        q_values.append(model.q_values(state_ids))
    np.testing.assert_allclose(*q_values, atol=1e-6)
