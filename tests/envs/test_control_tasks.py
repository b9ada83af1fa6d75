import copy
import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy.optimize import linprog
from scipy.stats import poisson

from vpi_envs import Battery, Clock, Dispatch, Goal, Heaters, Inventory, RandomCategories, Thermostat
from vpi_envs.tariff import TARIFF

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def compute_returns(env, policy, episode_count=200):
    episode_returns = np.zeros(episode_count)
    for episode in range(episode_count):
        observation, _ = env.reset(seed=1000 + episode)
        truncated = False
        while not truncated:
            observation, reward, _, truncated, _ = env.step(policy(observation))
            episode_returns[episode] += reward
    return episode_returns


def reset_env(env):
    env.reset(seed=0)
    return env


@pytest.mark.parametrize(
    "env",
    [
        Thermostat(continuous=True),
        Inventory("multidiscrete"),
        Inventory("dict"),
        Goal(3),
        Dispatch(3),
        RandomCategories(Goal()),
        *(Heaters(3, declared, 0.5) for declared in ("multidiscrete", "multibinary", "box")),
    ],
)
def test_variants_pass_the_env_checker(env):
    check_env(env, skip_render_check=True)


@pytest.mark.parametrize(
    ("name", "env_kwargs", "policy", "expected"),
    [
        ("Battery", {"strict": True}, "rule", 9.7),
        ("Thermostat", {}, "rule", -15.9),
        ("Inventory", {}, "rule", -773.7),
        ("Inventory", {"declared": "multidiscrete"}, "optimal_action", -677.9),
        ("Inventory", {"declared": "dict"}, "optimal_action", -677.9),
    ],
)
def test_reference_policies_achieve_the_documented_returns(name, env_kwargs, policy, expected):
    env = gym.make(f"vpi_envs/{name}-v0", **env_kwargs)
    assert compute_returns(env, getattr(env.unwrapped, policy)).mean() == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(("name", "env_kwargs"), [("Battery", {"strict": True}), ("Inventory", {})])
def test_optimal_actions_achieve_the_optimal_return(name, env_kwargs):
    env = gym.make(f"vpi_envs/{name}-v0", **env_kwargs)
    optimum = env.unwrapped.optimal_return()
    episode_returns = compute_returns(env, env.unwrapped.optimal_action)
    assert episode_returns.mean() == pytest.approx(
        optimum, abs=3 * episode_returns.std() / np.sqrt(len(episode_returns))
    )
    assert optimum > env.spec.reward_threshold


def test_battery_reward_includes_losses_and_degradation():
    assert reset_env(Battery()).step(2)[1] == pytest.approx(-0.08 * 2 / 0.95 - 0.02)
    assert reset_env(Battery()).step(0)[1] == pytest.approx(0.08 * 2 * 0.95 - 0.02)


def test_an_empty_battery_cannot_sell():
    lenient, strict = reset_env(Battery()), reset_env(Battery(strict=True))
    lenient.charge = strict.charge = 0
    observation, reward, *_ = lenient.step(0)
    assert (observation[1], reward, strict.action_masks().tolist()) == (0, 0, [False, True, True])
    with pytest.raises(ValueError, match="illegal"):
        strict.step(0)


def test_battery_optimum_lies_between_open_loop_and_perfect_foresight():
    def solve_optimal_schedule(prices):
        """A linear program over the kWh bought and sold in each hour."""
        cumulative_charge = np.c_[np.tri(len(prices)), -np.tri(len(prices))]
        limits = np.repeat([6, 4], len(prices))
        costs = np.r_[prices / 0.95, -prices * 0.95] + 0.01
        return -linprog(costs, np.r_[cumulative_charge, -cumulative_charge], limits, bounds=(0, 2)).fun

    env = reset_env(Battery())
    optimum = env.optimal_return(48)
    price_paths = [[env.reset(seed=seed)[0][2]] + [env.step(1)[0][2] for _ in range(47)] for seed in range(100)]
    assert (
        solve_optimal_schedule(np.tile(TARIFF, 2))
        < optimum
        < np.mean([solve_optimal_schedule(np.array(prices)) for prices in price_paths])
    )


def test_two_day_inventory_optimum_matches_the_best_single_order():
    demands = np.arange(80)
    probabilities = poisson.pmf(demands, 8)

    def compute_expected_cost(available):
        return probabilities @ (np.maximum(available - demands, 0) + 9 * np.maximum(demands - available, 0))

    second_day_costs = [
        probabilities @ [compute_expected_cost(max(18 - demand, 0) + order) for demand in demands]
        for order in range(21)
    ]
    assert Inventory().optimal_return(2) == pytest.approx(-compute_expected_cost(18) - min(second_day_costs))


def test_unknown_declared_space_raises():
    with pytest.raises(ValueError, match="box, multidiscrete or dict"):
        Inventory("tuple")


@pytest.mark.parametrize(("continuous", "action"), [(False, 3), (True, np.array([1.7]))])
def test_thermostat_step_at_full_power(continuous, action):
    env = reset_env(Thermostat(continuous))
    env.hour, env.indoor_temperature, env.weather_anomaly = 9.0, 14.0, 0.0
    observation, reward, *_ = env.step(action)
    assert observation[1] == pytest.approx(14 + 0.04 * (4 - 14) + 1.5, abs=0.15)
    assert reward == pytest.approx(-2 * 0.16 - 0.3 * (20 - observation[1]))


def test_thermostat_rule_has_equal_returns_with_continuous_and_discrete_actions():
    envs = [gym.make("vpi_envs/Thermostat-v0", continuous=continuous) for continuous in (False, True)]
    discrete_return, continuous_return = (compute_returns(env, env.unwrapped.rule, 20).mean() for env in envs)
    assert continuous_return == pytest.approx(discrete_return, abs=0.3)


@pytest.mark.parametrize(
    ("position", "goal"), [((0.13, -0.4), (0.31, -0.52)), ((0.96, 0.0), (0.9, 0.0)), ((-0.97, 0.95), (-0.9, 0.8))]
)
def test_goal_optimum_matches_exhaustive_search(position, goal):
    env = Goal()
    env.position, env.goal = np.array(position), np.array(goal)

    def simulate_actions(actions):
        env_copy = copy.copy(env)
        return sum(env_copy.step(action)[1] for action in actions)

    env.np_random = np.random.default_rng(0)
    assert env.optimal_return(5) == pytest.approx(max(map(simulate_actions, itertools.product(range(5), repeat=5))))


def test_goal_rule_is_nearly_optimal():
    env = gym.make("vpi_envs/Goal-v0", noise=2)
    optima = []
    for episode in range(50):
        env.reset(seed=1000 + episode)
        optima.append(env.unwrapped.optimal_return())
    regrets = optima - compute_returns(env, env.unwrapped.rule, 50)
    assert regrets.min() > -1e-9 and regrets.mean() < 0.3


def test_clock_is_monotonic_and_can_be_advanced():
    env = Clock(gym.make("CartPole-v1"))
    first, second = env.reset(seed=0)[0], env.reset(seed=0)[0]
    assert (second - first).tolist() == [0, 0, 0, 0, 1] and first[-1] > 1e9
    env.now += 86_400
    assert env.step(0)[0][-1] - second[-1] == 86_401
    assert Clock(gym.make("CartPole-v1"), np.float32).reset()[0].dtype == np.float32


def test_random_categories_are_uniform_and_preserve_the_trajectory():
    envs = Battery(), RandomCategories(Battery(), count=20, levels=4)
    clean, wrapped = ([env.reset(seed=1)[0]] + [env.step(1)[0] for _ in range(199)] for env in envs)
    np.testing.assert_array_equal([observation["real"] for observation in wrapped], clean)
    assert np.bincount(np.ravel([observation["idle"] for observation in wrapped])) == pytest.approx([1000] * 4, abs=90)


def test_dispatch_reward_is_job_value_minus_completion_time():
    env = reset_env(Dispatch(2))
    env.backlogs, env.speeds, env.size, env.value = np.array([3.0, 1.0]), np.array([2.0, 0.25]), 5.0, 8.0
    assert env.rule([3, 1, 2, 0.25, 5, 8]) == 0 and env.rule([3, 1, 2, 0.25, 5, 3]) == 2
    observation, reward, *_ = env.step(0)
    assert reward == 8 - (3 + 5) / 2 and observation[:2].tolist() == [6, 0.75]
    assert env.step(2)[1] == 0
