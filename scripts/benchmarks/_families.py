"""Families of synthetic offline datasets, each with randomly sampled parameters.

A family simulates a batch of episodes at once, so the true value of a policy is cheap to estimate. Its lower-cased
class name seeds its benchmarks.
"""

import math

import numpy as np
from gymnasium import spaces
from scipy.special import expit

from vpi_agents import Transitions

GAMMA = 0.99
HORIZON = 600
ROLLOUT_COUNT = 300  # per estimate of a value
BANDIT_ROLLOUT_COUNT = 50_000  # the same, for episodes of one step


class Family:
    """A simulator and its behaviour policy: `apply_rule`, or a random action with probability `epsilon`.

    The first `observed_count` columns of a state are observed, and any others are hidden.
    """

    action_space = spaces.Discrete(2)
    observed_count = 2
    episode_length = 200  # in a dataset
    apply_reference_policy = None  # for a family whose behaviour policy has the same value as a random policy

    def __init__(self, rng):
        self.epsilon = rng.uniform(0.1, 0.6)
        self.sample_parameters(rng)

    def sample_parameters(self, rng):
        """Sample the family's parameters from `rng`."""

    def reset(self, count, rng):
        return rng.random((count, self.observed_count))

    def step(self, states, actions, rng):
        """Return the next states, the rewards, and whether each episode terminates."""
        raise NotImplementedError

    def apply_rule(self, states, rng):
        return np.zeros(len(states), int)

    def sample_random_actions(self, states, rng):
        if isinstance(self.action_space, spaces.Discrete):
            return rng.integers(self.action_space.n, size=len(states))
        return rng.uniform(self.action_space.low[0], self.action_space.high[0], len(states))

    def sample_behaviour_actions(self, states, rng):
        is_random = rng.random(len(states)) < self.epsilon
        return np.where(is_random, self.sample_random_actions(states, rng), self.apply_rule(states, rng))

    def compute_extras(self, states, actions):
        return {}

    def sample_dataset_starts(self, count, rng):
        return self.reset(count, rng)

    def generate_dataset(self, transition_count, rng):
        """Return `transition_count` transitions of the behaviour policy. Only the last episode may be incomplete."""
        batches = []
        while sum(map(len, batches)) < transition_count:
            episode_count = math.ceil(transition_count / self.episode_length)
            states = self.sample_dataset_starts(episode_count, rng)
            is_running = np.ones(len(states), bool)
            step_records = []
            for step in range(self.episode_length):
                actions = self.sample_behaviour_actions(states, rng)
                next_states, rewards, terminated = self.step(states, actions, rng)
                terminated = np.broadcast_to(terminated, len(states))
                truncated = ~terminated & (step == self.episode_length - 1)
                step_records.append((is_running, states, actions, rewards, next_states, terminated, truncated))
                states, is_running = next_states, is_running & ~terminated
            is_valid, *columns = (np.stack(column, axis=1) for column in zip(*step_records, strict=True))
            states, actions, rewards, next_states, *end_flags = (column[is_valid] for column in columns)
            observations, next_observations = states[:, : self.observed_count], next_states[:, : self.observed_count]
            batches.append(
                Transitions(
                    observations, actions, rewards, next_observations, *end_flags, self.compute_extras(states, actions)
                )
            )
        return Transitions.concatenate(batches).take(np.arange(transition_count))

    def compute_return_terms(self, policy, scale=1):
        """Return one term per rollout. Their sum estimates the discounted return of `policy(states, rng)`.

        `scale` multiplies the number of rollouts. At equal `scale`, all policies have common random numbers. Later
        steps use fewer rollouts.
        """
        env_rng, policy_rng = np.random.default_rng(10**6 + scale).spawn(2)
        states = self.reset(scale * (BANDIT_ROLLOUT_COUNT if self.episode_length == 1 else ROLLOUT_COUNT), env_rng)
        is_running = np.ones(len(states), bool)
        return_terms = np.zeros(len(states))
        for step in range(HORIZON):
            states, rewards, terminated = self.step(states, policy(states, policy_rng), env_rng)
            return_terms[: len(states)] += GAMMA**step * rewards * is_running / len(states)
            rollout_count = int(scale * ROLLOUT_COUNT * GAMMA ** (step / 2))
            states, is_running = states[:rollout_count], (is_running & ~np.asarray(terminated))[:rollout_count]
            if not is_running.any():
                break
        return return_terms

    def estimate_policy_value(self, policy):
        return self.compute_return_terms(policy).sum()

    def compute_baseline_gap(self, behaviour_value):
        """Return the distance of `behaviour_value` from a random policy's value.

        Where that is 0 by design, the value of `apply_reference_policy` replaces `behaviour_value`.
        """
        reference_value = (
            self.estimate_policy_value(self.apply_reference_policy) if self.apply_reference_policy else behaviour_value
        )
        return abs(reference_value - self.estimate_policy_value(self.sample_random_actions))

    def wrap_model(self, model):
        def act(states, rng):
            actions = model.predict(states[:, : self.observed_count], deterministic=True)[0]
            return actions.reshape(len(states))

        return act


class Wear(Family):
    """Action 1 raises the reward and heats the machine. A random policy never approaches the heat at which it fails."""

    def sample_parameters(self, rng):
        self.epsilon = 1.0
        self.heating, self.cooling, self.loss = rng.uniform([0.012, 0.028, 50], [0.022, 0.04, 200])

    def reset(self, count, rng):
        return rng.random((count, 2)) * [0.2, 1]

    def apply_reference_policy(self, states, rng):
        return (states[:, 0] < 0.9).astype(int)

    def step(self, states, actions, rng):
        heat = np.clip(
            states[:, 0] + np.where(actions, self.heating, -self.cooling) + rng.normal(0, 0.003, len(states)), 0, 2
        )
        rewards = np.where(heat > 1, -self.loss, 1 + actions * (0.5 + states[:, 1]))
        return np.c_[heat, rng.random(len(states))], rewards, heat > 1


class Delay(Family):
    """A promotion has reward 1 now, and a cost `lag` steps later. No feature shows that a cost is pending."""

    def sample_parameters(self, rng):
        self.lag = rng.integers(2, 13)
        self.cost = rng.uniform(0.5, 3)

    def reset(self, count, rng):
        return np.c_[rng.random((count, 2)), np.zeros((count, self.lag))]

    def step(self, states, actions, rng):
        next_states = np.c_[rng.random((len(states), 2)), actions, states[:, 2:-1]]
        return next_states, states[:, 0] + actions - self.cost * states[:, -1], False


class Catastrophe(Family):
    """Action 1 has reward 1, and a large loss with probability `risk`. The expected loss is between 1/3 and 3."""

    def sample_parameters(self, rng):
        self.risk, mean_cost = np.exp(rng.uniform(np.log([0.005, 1 / 3]), np.log([0.05, 3])))
        self.loss = mean_cost / self.risk

    def step(self, states, actions, rng):
        next_states = rng.random(states.shape)
        is_catastrophe = rng.random(len(states)) < self.risk
        return next_states, states[:, 0] + actions * (1 - self.loss * is_catastrophe), False


class Sites(Family):
    """Confounding: action 1 only has a cost, but it is more frequent at the site with the higher rewards."""

    observed_count = 3
    apply_reference_policy = Family.apply_rule

    def sample_parameters(self, rng):
        self.premium, self.cost, self.noise = rng.uniform([0.5, 0.1, 0.05], [3, 0.5, 0.5])

    def reset(self, count, rng):
        return np.c_[rng.random((count, 2)), np.arange(count) % 2]

    def apply_rule(self, states, rng):
        return (states[:, 0] > np.where(states[:, 2], 0.2, 0.8)).astype(int)

    def step(self, states, actions, rng):
        rewards = (
            states[:, 1] + self.premium * states[:, 2] - self.cost * actions + rng.normal(0, self.noise, len(states))
        )
        return np.c_[rng.random((len(states), 2)), states[:, 2]], rewards, False


class Nothing(Family):
    """Action 1 is slightly worse than action 0, and the rewards are very noisy."""

    def sample_parameters(self, rng):
        self.cost, self.noise = rng.uniform([0.02, 0.5], [0.2, 2])

    def step(self, states, actions, rng):
        return (
            rng.random(states.shape),
            states[:, 0] - self.cost * actions + rng.normal(0, self.noise, len(states)),
            False,
        )


class Pendulum(Family):
    """Gymnasium's pendulum, with a uniformly random behaviour policy."""

    action_space = spaces.Box(-2, 2, (1,))
    observed_count = 3

    def sample_parameters(self, rng):
        self.epsilon = 1.0
        self.gravity = rng.uniform(8, 12)

    def reset(self, count, rng):
        angle = rng.uniform(-np.pi, np.pi, count)
        return np.c_[np.cos(angle), np.sin(angle), rng.uniform(-1, 1, count)]

    def apply_reference_policy(self, states, rng):
        cos, sin, speed = states.T
        missing_energy = 1.5 * self.gravity * (1 - cos) - speed**2 / 2
        return np.where(cos > 0.9, -10 * sin - 2 * speed, missing_energy * speed).clip(-2, 2)

    def step(self, states, actions, rng):
        angle = np.arctan2(states[:, 1], states[:, 0])
        cost = angle**2 + 0.1 * states[:, 2] ** 2 + 0.001 * actions**2
        speed = np.clip(states[:, 2] + 0.05 * (1.5 * self.gravity * states[:, 1] + 3 * actions), -8, 8)
        return np.c_[np.cos(angle + 0.05 * speed), np.sin(angle + 0.05 * speed), speed], -cost, False


class Reactor(Family):
    """A PI controller with dither. The sensor is delayed, the heater lags, and the integrator is not observed.

    A state contains the reading, the heat, the feed, the integrator and the latest temperatures.
    """

    action_space = spaces.Box(0, 1, (1,))
    observed_count = 1

    def sample_parameters(self, rng):
        self.lag = rng.integers(2, 7)
        self.dither, self.setpoint = rng.uniform([0.03, 93], [0.12, 97])

    def reset(self, count, rng):
        initial_temperatures = rng.uniform(75, 88, (count, 1))
        return np.c_[
            initial_temperatures,
            np.full(count, 0.4),
            rng.normal(0, 0.3, count),
            np.full(count, 0.5),
            initial_temperatures.repeat(self.lag, axis=1),
        ]

    def sample_behaviour_actions(self, states, rng):
        return (states[:, 3] + 0.02 * (self.setpoint - states[:, 0]) + rng.normal(0, self.dither, len(states))).clip(
            0, 1
        )

    def step(self, states, actions, rng):
        heat = states[:, 1] + 0.4 * (actions - states[:, 1])
        feed = 0.97 * states[:, 2] + rng.normal(0, 0.07, len(states))
        temperature = states[:, -1] + 0.08 * (60 - states[:, -1]) + 5 * heat + feed
        reading = states[:, 4] + rng.normal(0, 0.3, len(states))
        integral = (states[:, 3] + 0.0003 * (self.setpoint - reading)).clip(0, 1)
        rewards = (temperature.clip(max=100) - 80) / 20 - 20 * (temperature > 100)
        return np.c_[reading, heat, feed, integral, states[:, 5:], temperature], rewards, False


class Drift(Family):
    """A newsvendor whose demand drops at a change point in the dataset. True values use the final demand."""

    action_space = spaces.Discrete(5)
    episode_length = 50

    def sample_parameters(self, rng):
        self.change_point, self.demand_drop = rng.uniform([0.3, 0.3], [0.9, 0.7])

    def reset(self, count, rng):
        return np.c_[rng.random((count, 2)), np.full(count, 1 - self.demand_drop)]

    def sample_dataset_starts(self, count, rng):
        return np.c_[
            rng.random((count, 2)), np.where(np.arange(count) < self.change_point * count, 1, 1 - self.demand_drop)
        ]

    def apply_rule(self, states, rng):
        return np.ones(len(states), int)

    def step(self, states, actions, rng):
        demand = rng.poisson(states[:, 2] * (2 + 3 * states[:, 0]))
        return np.c_[rng.random((len(states), 2)), states[:, 2]], 2 * np.minimum(demand, actions) - actions, False


class Offers(Family):
    """A contextual bandit with 2 to 8 offers. Half of the datasets include the propensities."""

    observed_count = 5
    episode_length = 1

    def sample_parameters(self, rng):
        action_count = rng.integers(2, 9)
        self.action_space = spaces.Discrete(action_count)
        self.reward_weights, self.behaviour_bias = rng.normal(size=(2, self.observed_count, action_count))
        self.has_propensities = rng.random() < 0.5

    def reset(self, sample_count, rng):
        return rng.normal(size=(sample_count, self.observed_count))

    def compute_propensities(self, states):
        odds = np.exp(states @ (self.reward_weights + self.behaviour_bias) / 2)
        return (1 - self.epsilon) * odds / odds.sum(axis=1, keepdims=True) + self.epsilon / self.action_space.n

    def sample_behaviour_actions(self, states, rng):
        return (self.compute_propensities(states).cumsum(axis=1) > rng.random((len(states), 1))).argmax(axis=1)

    def compute_extras(self, states, actions):
        return (
            {"propensity": self.compute_propensities(states)[np.arange(len(states)), actions]}
            if self.has_propensities
            else {}
        )

    def compute_mean_reward(self, states, actions):
        return expit(np.sum(states * self.reward_weights.T[actions], axis=1) / 2 + np.sin(2 * states[:, 0]) - 1)

    def step(self, states, actions, rng):
        return states, 1.0 * (rng.random(len(states)) < self.compute_mean_reward(states, actions)), True


class Queue(Family):
    """Admit or reject a job. Each waiting job has a cost per step. The rule ignores the job's value."""

    def sample_parameters(self, rng):
        self.service_probability, self.waiting_cost = rng.uniform([0.3, 0.05], [0.7, 0.4])
        self.max_queue_length = rng.integers(2, 9)

    def reset(self, count, rng):
        return np.c_[np.zeros(count), rng.integers(1, 6, count)]

    def apply_rule(self, states, rng):
        return (states[:, 0] < self.max_queue_length).astype(int)

    def step(self, states, actions, rng):
        length = np.clip(states[:, 0] + actions - (rng.random(len(states)) < self.service_probability), 0, 30)
        return (
            np.c_[length, rng.integers(1, 6, len(states))],
            actions * states[:, 1] - self.waiting_cost * length,
            False,
        )


class Churn(Family):
    """A subscriber pays each month until they cancel. A discount costs now, and raises their satisfaction."""

    action_space = spaces.Discrete(3)
    episode_length = 60

    def sample_parameters(self, rng):
        self.lift, self.price, self.threshold = rng.uniform([0.02, 0.15, 0.1], [0.15, 0.45, 0.4])

    def apply_rule(self, states, rng):
        return (states[:, 0] < self.threshold).astype(int)

    def step(self, states, actions, rng):
        satisfaction = np.clip(
            0.9 * states[:, 0] + 0.02 + self.lift * actions * states[:, 1] + rng.normal(0, 0.05, len(states)), 0, 1
        )
        cancels = rng.random(len(states)) < 0.01 + 0.15 * (1 - satisfaction) ** 3
        return np.c_[satisfaction, states[:, 1]], 1 - self.price * actions, cancels


class Dosing(Family):
    """A bandit with a continuous dose. The rule uses only one of the two features that determine the optimal dose."""

    action_space = spaces.Box(0, 1, (1,))
    observed_count = 4
    episode_length = 1

    def sample_parameters(self, rng):
        self.ignored_feature_weight, self.dither, self.noise = rng.uniform([0, 0.03, 0.05], [0.4, 0.2, 0.5])

    def sample_behaviour_actions(self, states, rng):
        return np.clip(0.3 + 0.4 * states[:, 0] + rng.normal(0, self.dither, len(states)), 0, 1)

    def step(self, states, actions, rng):
        optimal_doses = 0.3 + 0.4 * states[:, 0] + self.ignored_feature_weight * (states[:, 1] - 0.5)
        return states, states[:, 2] - 4 * np.abs(actions - optimal_doses) + rng.normal(0, self.noise, len(states)), True


class Fishery(Family):
    """A larger catch has a higher immediate reward. A stock below `collapse_threshold` does not recover."""

    action_space = spaces.Discrete(4)
    episode_length = 100

    def sample_parameters(self, rng):
        self.growth_rate, self.collapse_threshold, self.harvest_threshold = rng.uniform(
            [0.2, 0.1, 0.5], [0.4, 0.3, 0.9]
        )

    def reset(self, count, rng):
        return np.c_[rng.uniform(0.6, 1, count), rng.random(count)]

    def apply_rule(self, states, rng):
        return (states[:, 0] > self.harvest_threshold).astype(int)

    def step(self, states, actions, rng):
        stock = states[:, 0]
        catch = 0.02 * actions * stock
        growth = self.growth_rate * stock * (1 - stock) * (stock - self.collapse_threshold) + stock * rng.normal(
            0, 0.01, len(states)
        )
        return np.c_[stock + growth - catch, rng.random(len(states))], 50 * catch * (0.5 + states[:, 1]), False


class Fatigue(Family):
    """A message gives a click now, and adds fatigue that decays over many steps. The fatigue is not observed."""

    episode_length = 100

    def sample_parameters(self, rng):
        self.fatigue_retention, self.fatigue_cost = rng.uniform([0.7, 0.1], [0.95, 1])

    def reset(self, count, rng):
        return np.c_[rng.random((count, 2)), np.zeros(count)]

    def apply_rule(self, states, rng):
        return (states[:, 0] > 0.7).astype(int)

    def step(self, states, actions, rng):
        fatigue = self.fatigue_retention * states[:, 2] + (1 - self.fatigue_retention) * actions
        rewards = actions * states[:, 0] - self.fatigue_cost * states[:, 2] + rng.normal(0, 0.3, len(states))
        return np.c_[rng.random((len(states), 2)), fatigue], rewards, False


class Maintenance(Family):
    """A part wears with its load until it is replaced or fails. Its wear is observed through a noisy sensor."""

    def sample_parameters(self, rng):
        self.epsilon /= 3
        self.sensor_noise, self.failure_cost, self.threshold = rng.uniform([0.01, 5, 0.3], [0.15, 30, 0.9])

    def reset(self, count, rng):
        return np.c_[np.zeros(count), rng.random(count), np.zeros(count)]

    def apply_rule(self, states, rng):
        return (states[:, 0] > self.threshold).astype(int)

    def step(self, states, actions, rng):
        wear = states[:, 2] * (1 - actions) + 0.1 * states[:, 1] * rng.exponential(size=len(states))
        fails = wear > 1
        wear = wear * ~fails
        next_states = np.c_[wear + rng.normal(0, self.sensor_noise, len(states)), rng.random(len(states)), wear]
        return next_states, -2.0 * actions - self.failure_cost * fails, False


class Tank(Family):
    """A valve regulates a level against heavy-tailed outflow. The rule's gain is too low, and 8 features are noise."""

    action_space = spaces.Box(-1, 1, (1,))
    observed_count = 9

    def sample_parameters(self, rng):
        self.gain, self.bias, self.effort_cost = rng.uniform([0.1, -0.2, 0.05], [0.8, 0.2, 0.5])

    def apply_rule(self, states, rng):
        return np.clip(self.bias - self.gain * states[:, 0], -1, 1)

    def step(self, states, actions, rng):
        level = np.clip(0.98 * states[:, 0] + 0.3 * actions + 0.1 * rng.standard_t(3, len(states)), -4, 4)
        return np.c_[level, rng.random((len(states), 8))], -(level**2) - self.effort_cost * actions**2, False


class Pricing(Family):
    """A bandit with a continuous price. A higher price sells less often, and the rule ignores the customer."""

    action_space = spaces.Box(1, 3, (1,))
    observed_count = 3
    episode_length = 1

    def sample_parameters(self, rng):
        self.price, self.sensitivity = rng.uniform([1.3, 1], [2.7, 4])

    def apply_rule(self, states, rng):
        return np.full(len(states), self.price)

    def step(self, states, actions, rng):
        sale_probabilities = expit(self.sensitivity * (1 + 2 * states[:, 0] - actions))
        return states, actions * (rng.random(len(states)) < sale_probabilities), True


class Irrigation(Family):
    """A crop grows best in moist soil, and water costs. The rule ignores the forecast of rain."""

    action_space = spaces.Discrete(3)
    episode_length = 90

    def sample_parameters(self, rng):
        self.drying_rate, self.price, self.threshold = rng.uniform([0.05, 0.02, 0.3], [0.2, 0.3, 0.7])

    def apply_rule(self, states, rng):
        return 2 * (states[:, 0] < self.threshold)

    def step(self, states, actions, rng):
        rain = (rng.random(len(states)) < states[:, 1] ** 2) * rng.exponential(0.15, len(states))
        moisture = np.clip((1 - self.drying_rate) * states[:, 0] + 0.08 * actions + rain, 0, 1.5)
        return np.c_[moisture, rng.random(len(states))], -4 * (moisture - 0.6) ** 2 - self.price * actions, False


class Scaling(Family):
    """Remove a server, keep them or add one, for an AR(1) load. Unserved load has the highest cost."""

    action_space = spaces.Discrete(3)

    def sample_parameters(self, rng):
        self.spare_servers, self.penalty, self.load_noise = rng.uniform([-1, 2, 0.2], [4, 10, 0.8])

    def reset(self, count, rng):
        return np.c_[rng.uniform(6, 14, count), np.full(count, 10)]

    def apply_rule(self, states, rng):
        return 1 + np.sign(np.round(states[:, 0] + self.spare_servers - states[:, 1])).astype(int)

    def step(self, states, actions, rng):
        load = np.maximum(states[:, 0] + 0.05 * (10 - states[:, 0]) + rng.normal(0, self.load_noise, len(states)), 0)
        servers = np.clip(states[:, 1] + actions - 1, 1, 25)
        return np.c_[load, servers], -servers - self.penalty * np.maximum(load - servers, 0), False


class Integrator(Family):
    """A PI controller regulates a level against a load that differs between episodes. Half of the datasets have dither.

    A state contains the level, and then the load and the integrator, which are not observed.
    """

    action_space = spaces.Box(-2, 2, (1,))
    observed_count = 1
    episode_length = 100

    def sample_parameters(self, rng):
        self.epsilon = 0.0
        self.dither = max(rng.uniform(-0.3, 0.3), 0)
        self.proportional_gain, self.integral_gain, self.effort_cost = rng.uniform([0.5, 0.1, 0], [2, 0.5, 0.05])

    def reset(self, count, rng):
        return np.c_[rng.uniform(-1, 1, (count, 2)), np.zeros(count)]

    def sample_behaviour_actions(self, states, rng):
        return (rng.normal(0, self.dither, len(states)) - self.proportional_gain * states[:, 0] - states[:, 2]).clip(
            -2, 2
        )

    def step(self, states, actions, rng):
        level = 0.95 * states[:, 0] + 0.2 * (actions + states[:, 1]) + rng.normal(0, 0.02, len(states))
        integral = states[:, 2] + self.integral_gain * states[:, 0]
        return np.c_[level, states[:, 1], integral], -(level**2) - self.effort_cost * actions**2, False


class Hysteresis(Family):
    """A relay switches at the edges of a dead band, since each switch costs. Half of the datasets have random actions.

    A state contains the temperature's error and the heat loss, and then the relay's position, which is not observed.
    """

    def sample_parameters(self, rng):
        self.epsilon = max(rng.uniform(-0.15, 0.15), 0)
        self.dead_band, self.switching_cost = rng.uniform([0.3, 0.5], [1, 3])

    def reset(self, count, rng):
        return np.c_[rng.uniform([-1, 0.3], [1, 0.7], (count, 2)), np.zeros(count)]

    def apply_rule(self, states, rng):
        return np.where(np.abs(states[:, 0]) > self.dead_band, states[:, 0] < 0, states[:, 2]).astype(int)

    def step(self, states, actions, rng):
        error = 0.98 * states[:, 0] + 0.3 * (actions - states[:, 1]) + rng.normal(0, 0.03, len(states))
        return np.c_[error, states[:, 1], actions], -(error**2) - self.switching_cost * (actions != states[:, 2]), False


def map_by_name(*families):
    return {family.__name__.lower(): family for family in families}


TUNING_FAMILIES = map_by_name(
    Wear, Delay, Catastrophe, Sites, Nothing, Pendulum, Reactor, Drift, Offers, Dosing, Fatigue
)
# The estimator was never tuned on these families.
HELD_OUT_FAMILIES = map_by_name(Queue, Churn, Fishery, Maintenance, Tank, Pricing, Irrigation, Scaling)
STATEFUL_FAMILIES = map_by_name(Integrator, Hysteresis)
