"""Box, MultiDiscrete and MultiBinary actions, through every interface."""

from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from stable_baselines3 import SAC

from toys import compute_mean_return
from vpi_agents import VPI, Policy, Transitions
from vpi_agents.actions import make_action_set
from vpi_agents.cli import main
from vpi_agents.data.sources import read_transitions
from vpi_agents.dictionaries import RBF
from vpi_agents.experiments.run_directories import LAST_MODEL_FILE
from vpi_agents.export import export_onnx
from vpi_agents.learners import VPILearner, VPISettings

SPACES = {
    "1-d box": spaces.Box(-2, 2, (1,)),
    "scalar box": spaces.Box(0.1, 0.7, ()),
    "matrix box": spaces.Box(np.float32([[0.1, -3e4], [5, 1]]), np.float32([[0.3, 1e4], [5, 2]])),
    "half precision": spaces.Box(-0.3, 0.7, (2,), np.float16),
    "integer box": spaces.Box(-3, 9, (2,), np.int16),
    "multidiscrete": spaces.MultiDiscrete([3, 2, 5], np.int32, start=[-1, 0, 10]),
    "1-d multidiscrete": spaces.MultiDiscrete([4]),
    "multibinary": spaces.MultiBinary([2, 2]),
}
parametrize_spaces = pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)


def get_bounds(space):
    if isinstance(space, spaces.Box):
        return space.low.astype(float), space.high.astype(float)
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape), np.ones(space.shape)
    return space.start, space.start + space.nvec - 1


class TargetEnv(gym.Env):
    """One-step episodes. The target of each action component is one feature, as a fraction of its range."""

    observation_space = spaces.Box(0, 1, (2,))

    def __init__(self, space):
        self.action_space = space
        self.low, self.high = get_bounds(space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.random(2, np.float32)
        return self.state, {}

    def step(self, action):
        assert action.dtype == self.action_space.dtype and self.action_space.contains(np.asarray(action)), action
        return self.state, self.compute_reward(self.state, action), True, False, {}

    def compute_reward(self, state, action):
        width = self.high - self.low
        relative_error = (action - self.low - width * np.resize(state, width.shape)) / np.where(width, width, 1)
        return -float(np.mean(relative_error**2))

    def compute_optimal_reward(self, state):
        action = self.low + (self.high - self.low) * np.resize(state, self.low.shape)
        return self.compute_reward(state, action if self.action_space.dtype.kind == "f" else np.round(action))


STATES = np.random.default_rng(0).random((200, 2), np.float32)


def compute_regret(model, env):
    actions = model.predict(STATES, deterministic=True)[0]
    return np.mean(
        [
            env.compute_optimal_reward(state) - env.compute_reward(state, action)
            for state, action in zip(STATES, actions, strict=True)
        ]
    )


@parametrize_spaces
def test_each_space_is_learned_saved_explained_and_exported(Agent, space, tmp_path):
    env = TargetEnv(space)
    model = Agent("rbf", env, seed=0).learn(800)
    assert compute_regret(model, env) < 0.01  # a random policy has about 0.15
    actions = model.predict(STATES, deterministic=True)[0]
    assert actions.shape == (len(STATES), *space.shape) and actions.dtype == space.dtype
    assert all(space.contains(np.asarray(model.predict(state)[0])) for state in STATES)
    rewards = [env.compute_reward(state, action) for state, action in zip(STATES, actions, strict=True)]
    values = model.q_values(STATES, actions)
    assert np.abs(values - rewards).mean() < 0.03
    assert model.q_values(STATES[0], actions[0]) == pytest.approx(values[0])

    model.save(tmp_path / "m")
    np.testing.assert_array_equal(Policy.load(tmp_path / "m").predict(STATES)[0], actions)
    loaded = Agent.load(tmp_path / "m", TargetEnv(space))
    np.testing.assert_array_equal(loaded.experience().actions, model.experience().actions)
    assert len(loaded.learn(50).experience()) == 850
    assert "its weight for" in str(model.explain()) and model.explain().figure().axes

    export_onnx(model.policy, tmp_path / "m.onnx")
    exported, exported_values, _ = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"observation": STATES})
    assert exported.dtype == space.dtype
    np.testing.assert_array_equal(exported, actions)
    np.testing.assert_allclose(exported_values.reshape(len(STATES), -1).max(axis=1), values, atol=0.01)


@pytest.mark.parametrize("name", ["1-d box", "multidiscrete"])
@pytest.mark.parametrize("policy", ["tiles", "wavelets", "fourier"])
def test_each_dictionary_reaches_low_regret(Agent, policy, name):
    env = TargetEnv(SPACES[name])
    assert compute_regret(Agent(policy, env, seed=0).learn(800), env) < 0.02


@pytest.mark.parametrize("name", ["1-d box", "multidiscrete"])
@pytest.mark.parametrize(
    "settings",
    [
        {"preset": "paper", "iterations": 3},
        {"preset": "fqi"},
        {"preset": "paper", "iterations": 3, "selection": "validation"},
        {"learned_atoms": False},
    ],
    ids=str,
)
def test_nondefault_settings_reach_low_regret(settings, name):
    env = TargetEnv(SPACES[name])
    assert compute_regret(VPI("rbf", env, seed=0, **settings).learn(500), env) < 0.05


def make_dataset(env, row_count=1500):
    env.action_space.seed(0)
    states = np.random.default_rng(1).random((row_count, 2), np.float32)
    actions = np.array([env.action_space.sample() for _ in states])
    rewards = [env.compute_reward(state, action) for state, action in zip(states, actions, strict=True)]
    return {
        "observations": states,
        "actions": actions,
        "rewards": rewards,
        "next_observations": states,
        "terminated": np.ones(row_count),
    }


@pytest.mark.parametrize("name", ["matrix box", "multidiscrete", "multibinary"])
def test_datasets_are_fitted(Agent, name):
    env = TargetEnv(SPACES[name])
    assert compute_regret(Agent("rbf", env, seed=0).fit(Transitions(**make_dataset(env))), env) < 0.01


@pytest.mark.parametrize("name", ["1-d box", "multibinary"])
def test_vpi_fit_infers_the_action_space_from_the_dataset(name, tmp_path):
    env = TargetEnv(SPACES[name])
    np.savez(tmp_path / "log.npz", **make_dataset(env))
    assert not main(["fit", str(tmp_path / "log.npz"), "--logs", str(tmp_path)])
    assert compute_regret(Policy.load(next(tmp_path.glob(f"log_vpi*/{LAST_MODEL_FILE}"))), env) < 0.01


def test_sac_buffer_actions_are_rescaled_to_the_env_actions():
    taken_actions = []
    env = gym.wrappers.TransformAction(
        gym.make("Pendulum-v1"), lambda action: taken_actions.append(action) or action, None
    )
    buffer = SAC("MlpPolicy", env, buffer_size=50, seed=0).learn(20).replay_buffer
    np.testing.assert_allclose(read_transitions(buffer).actions, np.ravel(taken_actions), atol=1e-6)


def test_errors_for_invalid_spaces_and_actions_name_the_fix(tmp_path):
    def make_model(space):
        return VPI("rbf", None, observation_space=TargetEnv.observation_space, action_space=space)

    with pytest.raises(ValueError, match="give the Box finite bounds"):
        make_model(spaces.Box(0, np.inf, (2,)))
    with pytest.raises(ValueError, match="in an ActionWrapper"):
        make_model(spaces.Tuple([spaces.Discrete(2)]))
    box_model = make_model(spaces.Box(0, 1, (2,)))
    with pytest.raises(ValueError, match=r"q_values\(observation, actions\)"):
        box_model.q_values(STATES)
    with pytest.raises(ValueError, match="one for each of 200"):
        box_model.q_values(STATES, STATES[:3])
    with pytest.raises(ValueError, match="row 1: it is not in Box"):
        box_model.q_values(STATES[:2], [[0, 1], [0, 1.1]])
    with pytest.raises(ValueError, match=r"of shape \(2,\)"):
        box_model.fit(make_dataset(TargetEnv(SPACES["multidiscrete"]), 10))
    VPI("rbf", TargetEnv(spaces.MultiBinary(2))).learn(10).save_replay_buffer(tmp_path / "multibinary")
    with pytest.raises(ValueError, match="another task"):
        box_model.load_replay_buffer(tmp_path / "multibinary")


@parametrize_spaces
def test_the_greedy_step_is_as_good_as_random_search(space):
    actions = make_action_set(space)
    rng = np.random.default_rng(0)
    head_values = rng.normal(size=(actions.n_heads, 20))
    max_sampled_values = np.max(
        [actions.compute_values(head_values, np.array([actions.sample(rng)] * 20)) for _ in range(300)], axis=0
    )
    greedy_actions = actions.select_greedy(head_values)
    np.testing.assert_allclose(
        actions.compute_values(head_values, greedy_actions),
        (actions.compute_head_weights(greedy_actions) * head_values.T).sum(axis=1),
    )
    assert (actions.compute_values(head_values, greedy_actions) >= max_sampled_values - 1e-3).all()
    np.testing.assert_allclose(
        actions.compute_max_values(head_values), actions.compute_values(head_values, greedy_actions), atol=0.05
    )


@pytest.mark.slow
def test_the_pendulum_is_swung_up(Agent):
    returns = [
        compute_mean_return(Agent("rbf", "Pendulum-v1", seed=seed).learn(3200), lambda: gym.make("Pendulum-v1"), 40)
        for seed in range(5)
    ]
    assert np.median(returns) >= -200


@pytest.mark.slow
def test_seven_heaters_approach_the_return_of_the_rule_policy():
    def make_env():
        return gym.make("vpi_envs/Heaters-v0")

    rule_policy = SimpleNamespace(get_vec_normalize_env=lambda: None)
    rule_policy.predict = lambda states, deterministic: (list(map(make_env().unwrapped.rule, states)), None)
    assert compute_mean_return(VPI("rbf", make_env(), seed=0).learn(4000), make_env) > 2 * compute_mean_return(
        rule_policy, make_env
    )  # random: 7x


def test_q_values_are_invariant_to_the_numbering_of_unordered_actions():
    rng = np.random.default_rng(0)
    states, taken_actions = rng.random((3000, 2)), rng.integers(12, size=3000)
    rewards = (states * rng.normal(size=(12, 2))[taken_actions]).sum(axis=1)

    def fit_q_values(codes):
        learner = VPILearner(RBF(), np.zeros(2, int), 12, VPISettings(ridge=1.0))  # the ridge damps rounding errors
        data = Transitions(states, codes[taken_actions], rewards, states, np.ones(3000))
        return learner.fit(data, rng=np.random.default_rng(0)).q(STATES)[codes]

    np.testing.assert_allclose(fit_q_values(rng.permutation(12)), fit_q_values(np.arange(12)), atol=1e-4)


@pytest.mark.slow
def test_learning_generalizes_across_ordinal_actions():
    make_env = partial(gym.make, "vpi_envs/Inventory-v0")
    assert (
        np.median(
            [compute_mean_return(VPI("rbf", make_env(), seed=seed).learn(3000), make_env, 40) for seed in range(3)]
        )
        > -750
    )
