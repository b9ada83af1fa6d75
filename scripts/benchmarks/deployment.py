"""A deployed policy: out-of-distribution detection, six weekly refits, and call latency. Arguments select sections."""

import sys
import timeit
from functools import partial

import gymnasium as gym
import numpy as np
from _shared import print_header, print_row
from scipy.interpolate import RegularGridInterpolator
from threadpoolctl import threadpool_limits

from vpi_agents import VPI, Transitions
from vpi_agents.experiments.tasks import Task
from vpi_envs import Dryer

OOD_TASKS = [
    Task("CartPole-v1"),
    Task("CartPole-v1", 100),
    Task("MountainCar-v0"),
    Task("Acrobot-v1"),
    Task("Pendulum-v1"),
    Task("vpi_envs/Thermostat-v0"),
    Task("vpi_envs/Battery-v0"),
    Task("vpi_envs/Dispatch-v0"),
]
STEPS_PER_WEEK = 3000
EFFICIENCIES = (1.0, 1.0, 0.7, 0.7, 0.7, 0.7)
EPSILON = 0.2
REGRESSION_THRESHOLD = 0.05  # as a fraction of the optimal policy's gain over the rule


def collect_with_propensities(env, act, step_count, seed):
    """Collect `step_count` transitions in `env`. `act(observation)` returns an action and its propensity."""
    observation, transitions = env.reset(seed=seed)[0], []
    for _ in range(step_count):
        action, propensity = act(observation)
        next_observation, reward, terminated, truncated, _ = env.step(action)
        transitions.append((observation, action, reward, next_observation, terminated, truncated, propensity))
        observation = env.reset()[0] if terminated or truncated else next_observation
    *columns, propensities = map(np.array, zip(*transitions, strict=True))
    return Transitions(*columns, extras={"propensity": propensities})


def run_ood_detection_benchmark():
    """Measure the detector on the greedy policy's states, and on outliers.

    An outlier has one selected feature set to five standard deviations from the training mean.
    """
    print_header("Task", "Fresh states flagged", "Worst of 3 seeds", "Five spreads out", "Worst", "Input named")
    for task in OOD_TASKS:
        rates = []
        for seed in range(3):
            model = VPI("RbfPolicy", task.make(), seed=seed).learn(3000)
            policy, rng = model.policy, np.random.default_rng(seed)
            fresh_states = collect_with_propensities(
                task.make(), lambda observation, policy=policy: policy.explore(observation, 0), 3000, 10**6
            ).observations
            training_states = model.experience().observations
            feature_indices = rng.choice(np.flatnonzero(policy.q.relevance.passed_screening), len(fresh_states))
            outliers = fresh_states.copy()
            outliers[np.arange(len(outliers)), feature_indices] = (
                training_states.mean(0)[feature_indices]
                + rng.choice([-5, 5], len(outliers)) * training_states.std(0)[feature_indices]
            )
            is_attributed = [
                policy.coder.feature_names[index] in names
                for index, names in zip(feature_indices, policy.unfamiliar_inputs(outliers), strict=True)
            ]
            rates.append(
                [policy.unfamiliar(fresh_states).mean(), policy.unfamiliar(outliers).mean(), np.mean(is_attributed)]
            )
        means = np.mean(rates, axis=0)
        cells = means[0], np.max(rates, axis=0)[0], means[1], np.min(rates, axis=0)[1], means[2]
        print_row(task.name, *(f"{rate:.1%}" for rate in cells))


def compute_mean_reward(dryer, act):
    """Return the mean reward per step of `act`, over 500 episodes with common random numbers.

    act: maps states (n, 2) to actions.
    """
    rng = np.random.default_rng(0)
    state, mean_reward = rng.uniform([50, 16], [70, 24], (500, 2)).T, 0.0
    for _ in range(100):
        state, rewards = dryer.simulate_step(state, act(state.T), rng.normal(size=(2, 500)))
        mean_reward += rewards.mean() / 100
    return mean_reward


def solve_optimal_policy(dryer):
    """Return the optimal policy, by value iteration on a grid with Gauss-Hermite quadrature over the noise."""
    axes = np.linspace(20, 110, 91), np.linspace(8, 32, 25)
    nodes, weights = np.polynomial.hermite_e.hermegauss(3)
    noise = np.reshape(np.meshgrid(nodes, nodes), (2, -1, 1, 1))
    probabilities = np.outer(weights, weights).ravel() / (2 * np.pi)

    def compute_q_values(states, values):
        next_states, rewards = dryer.simulate_step(states.T, np.arange(4)[:, None], noise)
        interpolate = RegularGridInterpolator(axes, values, bounds_error=False, fill_value=None)
        next_values = interpolate(np.moveaxis(next_states, 0, -1))
        return np.tensordot(probabilities, rewards + 0.99 * next_values, 1)

    grid = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    values = np.zeros(grid.shape[:2])
    for _ in range(30):
        values = compute_q_values(grid.reshape(-1, 2), values).max(axis=0).reshape(values.shape)
    return lambda states: compute_q_values(states, values).argmax(axis=0)


def make_rule_policy(dryer):
    return lambda states: np.array([dryer.rule(state) for state in states])


def simulate_weekly_refits(seed):
    """Yield each weekly fit's verdict and the policy in use after it, which is the rule until a policy is deployed."""
    rng, model, deployed_policy = np.random.default_rng(seed), VPI("RbfPolicy", None, seed=seed), None

    def explore(observation):
        if deployed_policy:
            return model.policy.explore(observation, EPSILON)
        rule_action = Dryer().rule(observation)
        action = rng.integers(4) if rng.random() < EPSILON else rule_action
        return action, EPSILON / 4 + (1 - EPSILON) * (action == rule_action)

    for week, efficiency in enumerate(EFFICIENCIES):
        model.fit(
            collect_with_propensities(
                gym.make("vpi_envs/Dryer-v0", efficiency=efficiency), explore, STEPS_PER_WEEK, 10 * seed + week
            )
        )
        model.policy.rng = rng
        q, actions = model.policy.q, model.policy.actions
        if not q.is_withheld:
            deployed_policy = partial(act_greedily, q, actions)
        yield model.fit_report.verdict, deployed_policy or make_rule_policy(Dryer())


def act_greedily(q, actions, states):
    return actions.select_greedy(q.compute_preferences(states, actions, None))


def run_weekly_refits_benchmark(seeds=range(10)):
    dryers = {efficiency: Dryer(efficiency) for efficiency in EFFICIENCIES}
    optimal_rewards = {
        efficiency: compute_mean_reward(dryer, solve_optimal_policy(dryer)) for efficiency, dryer in dryers.items()
    }
    optimality_gaps = {
        efficiency: optimal_rewards[efficiency] - compute_mean_reward(dryer, make_rule_policy(dryer))
        for efficiency, dryer in dryers.items()
    }
    print_header(
        "Seed", "Weeks that say better", "Clearly worse", "First policy", "Last policy", "Share of the possible gain"
    )
    for seed in seeds:
        verdicts, policies = zip(*simulate_weekly_refits(seed), strict=True)
        regression_count = sum(
            compute_mean_reward(dryers[efficiency], new_policy)
            < compute_mean_reward(dryers[efficiency], old_policy) - REGRESSION_THRESHOLD * optimality_gaps[efficiency]
            for efficiency, old_policy, new_policy in zip(EFFICIENCIES[1:], policies, policies[1:], strict=False)
        )
        first_reward, last_reward = (
            compute_mean_reward(dryers[EFFICIENCIES[-1]], policy) for policy in (policies[0], policies[-1])
        )
        improved_weeks = ", ".join(str(week) for week, verdict in enumerate(verdicts, 1) if verdict == "better")
        print_row(
            seed,
            improved_weeks,
            regression_count,
            first_reward,
            last_reward,
            f"{(last_reward - first_reward) / (optimal_rewards[EFFICIENCIES[-1]] - first_reward):.0%}",
        )
    print(f"\nThe best policy earns {optimal_rewards[EFFICIENCIES[-1]]:.3g} a step on the fouled dryer.")


def run_call_latency_benchmark():
    print_header("Task", "Observations", "predict, µs", "unfamiliar", "explore", "predict with memory")
    for task in (Task("CartPole-v1"), Task("vpi_envs/Dispatch-v0")):
        memoryless_model, memory_model = (
            VPI("RbfPolicy", task.make(), seed=0, memory=memory).learn(2000) for memory in (False, True)
        )
        observations = memoryless_model.experience().observations
        for batch in (observations[0], observations.repeat(5, axis=0)):
            state = memory_model.policy.predict(batch, episode_start=True)[1]
            calls_to_time = [
                (memoryless_model.policy.predict, batch),
                (memoryless_model.policy.unfamiliar, batch),
                (memoryless_model.policy.explore, batch),
                (memory_model.policy.predict, batch, state),
            ]
            call_count = 500 if batch.ndim == 1 else 1
            durations = [
                min(timeit.repeat(lambda call=call: call[0](*call[1:]), number=call_count)) / call_count
                for call in calls_to_time
            ]
            print_row(
                task.name, f"{len(np.atleast_2d(batch)):,}", *(f"{1e6 * duration:,.0f}" for duration in durations)
            )


SECTIONS = {
    "unfamiliar": run_ood_detection_benchmark,
    "weeks": run_weekly_refits_benchmark,
    "calls": run_call_latency_benchmark,
}

if __name__ == "__main__":
    threadpool_limits(1)
    for name in sys.argv[1:] or SECTIONS:
        SECTIONS[name]()
