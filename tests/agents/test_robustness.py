"""Degenerate tasks are solved, and non-finite values or failed fits leave the policy and the buffer intact."""

import gymnasium as gym
import numpy as np
import pytest

from toys import Counter, OneState, compute_mean_return, make_transformed_env, sample_observations
from vpi_agents import ODDSTD, VPI
from vpi_agents.learners import api, odds_td
from vpi_agents.learners.actor_critic.learner import ActorCritic
from vpi_agents.sparse import SolverError

CARTPOLE = "CartPole-v1"


class CorruptedStep(gym.Wrapper):
    """CartPole in which `value` replaces the reward or the pole angle, as `field` selects, at step `step_number`."""

    def __init__(self, field, value, step_number=281):
        super().__init__(gym.make(CARTPOLE))
        self.field, self.value, self.remaining_steps = field, value, step_number

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.remaining_steps -= 1
        if self.remaining_steps == 0 and self.field == "reward":
            reward = self.value
        elif self.remaining_steps == 0:
            observation[2], terminated = self.value, self.field == "terminal observation"
        return observation, reward, terminated, truncated, info


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("field", ["observation", "terminal observation", "reward"])
def test_non_finite_value_raises_immediately_and_preserves_progress(field, value):
    model = VPI("RbfPolicy", CorruptedStep(field, value), seed=0, feature_names=["x", "v", "angle", "spin"])
    with pytest.raises(
        ValueError, match="At step 281, the " + ("reward is" if field == "reward" else "obs.* input angle")
    ):
        model.learn(1000)
    reference = VPI("RbfPolicy", CARTPOLE, seed=0).learn(249)
    assert len(model.replay_buffer) == model.num_timesteps == 280
    np.testing.assert_array_equal(model.q_values(sample_observations()), reference.q_values(sample_observations()))
    assert model.learn(20, reset_num_timesteps=False).num_timesteps == 300


def test_predict_rejects_invalid_observations():
    model = VPI("RbfPolicy", CARTPOLE)
    for observation, message in [
        (np.array([0, np.nan, 0, 0]), r"nan in input obs\[1\]"),
        (np.zeros(3), r"shape \(3,\)"),
        (gym.make(CARTPOLE).reset(), r"returns \(observation, info\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.predict(observation)


@pytest.mark.parametrize("policy", ["rbf", "tiles", "wavelets"])
def test_q_values_are_invariant_to_feature_scale_and_proportional_to_reward_scale(Agent, policy):
    scales = 2.0 ** np.array([-20, 20, 3, -7])  # powers of two, so that scaling adds no rounding error
    unscaled = Agent(policy, make_transformed_env(CARTPOLE, np.copy), seed=0).learn(300)
    env = gym.wrappers.TransformReward(
        make_transformed_env(CARTPOLE, lambda obs: obs * scales), lambda reward: reward * 2.0**-20
    )
    scaled = Agent(policy, env, seed=0).learn(300)
    np.testing.assert_allclose(
        scaled.q_values(sample_observations() * scales) * 2**20,
        unscaled.q_values(sample_observations()),
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.slow
def test_agent_learns_with_constant_duplicated_and_heavy_tailed_features(Agent):
    rng = np.random.default_rng(0)

    def make_env():
        return make_transformed_env(CARTPOLE, lambda obs: np.r_[obs, 1e6 + 0.1, obs[2], rng.standard_cauchy(2)])

    assert compute_mean_return(Agent("RbfPolicy", make_env(), seed=0).learn(5000), make_env) > 400


@pytest.mark.parametrize("policy", ["rbf", "tiles", "wavelets", "fourier"])
@pytest.mark.parametrize(
    ("make_env", "settings", "expected_value"),
    [
        (lambda: OneState(0.0), {}, 0.0),
        (lambda: OneState(actions=1), {"gamma": 0.5}, 2.0),
        (lambda: Counter(length=10**9), {"gamma": 0}, 1.0),
        (lambda: Counter(length=1), {"gamma": 0.5, "buffer_size": 1, "learning_starts": 0}, 2.0),
    ],
    ids=["zero reward", "one action", "continuing, gamma 0", "one-step episodes, buffer_size 1"],
)
def test_degenerate_tasks_have_exact_values(Agent, policy, make_env, settings, expected_value):
    model = Agent(policy, make_env(), seed=0, **settings).learn(300)
    assert model.q_values(model.experience().observations[-1]).max() == pytest.approx(
        expected_value, rel=0.02, abs=1e-9
    )


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("exploration_noise", [0, 1e-300, 1e-3])
def test_continuous_policy_learns_with_negligible_exploration_noise(exploration_noise):
    model = VPI("RbfPolicy", "Pendulum-v1", seed=0, exploration_noise=exploration_noise).learn(2500)
    assert compute_mean_return(model, lambda: gym.make("Pendulum-v1")) > -400  # random actions: about -1,200


def test_diverged_fit_does_not_replace_the_policy(Agent, monkeypatch):
    model = Agent("RbfPolicy", CARTPOLE, seed=0).learn(300)
    previous_q = model.policy.q

    def make_nan_critic(context, counterfactuals, advantage, critic):
        return context.build_critic(critic.weights * np.nan, critic.offset)

    monkeypatch.setattr(
        api, "ActorCritic", lambda dictionary, settings, _: ActorCritic(dictionary, settings, make_nan_critic)
    )
    model.train()
    assert model.policy.q is previous_q and model.logger.name_to_value["train/fit_rejected"] == 1


def test_solver_error_does_not_stop_training(monkeypatch):
    model = ODDSTD("RbfPolicy", CARTPOLE, seed=0).learn(300)
    previous_q = model.policy.q

    def raise_solver_error(*_):
        raise SolverError

    monkeypatch.setattr(odds_td.DenoisedDantzigTD, "solve", raise_solver_error)
    assert model.learn(200).num_timesteps == 200 and model.policy.q is previous_q
