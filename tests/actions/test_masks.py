from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_with_masks
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper, VecMonitor, VecNormalize

from toys import Counter, TableMDP, compute_mean_return
from vpi_agents import VPI, Policy, Transitions
from vpi_agents.export import export_onnx
from vpi_envs import Battery

make_strict_battery = partial(gym.make, "vpi_envs/Battery-v0", strict=True)


class RandomMaskEnv(gym.Env):
    """Samples each step's mask at random, hides it from the observation, and raises on an illegal action."""

    observation_space = spaces.Box(0, 1, (2,))

    def __init__(self, space=None, action_counts=(4,), is_mask_in_info=True):
        self.action_space, self.action_counts, self.is_mask_in_info = (
            space or spaces.Discrete(4),
            action_counts,
            is_mask_in_info,
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation()

    def step(self, action):
        assert all(mask[code] for mask, code in zip(self.component_masks, np.ravel(action), strict=True))
        self.step_count += 1
        observation, info = self.sample_observation()
        return observation, float(np.sum(action)), False, self.step_count == 7, info

    def sample_observation(self):
        self.component_masks = [
            self.np_random.permutation(count) < self.np_random.integers(count) + 1 for count in self.action_counts
        ]
        info = {"action_mask": np.int8(self.get_mask())} if self.is_mask_in_info else {}
        return self.np_random.random(2, np.float32), info

    def get_mask(self):
        return np.hstack(self.component_masks)


def make_mask_method_env():
    return ActionMasker(RandomMaskEnv(is_mask_in_info=False), RandomMaskEnv.get_mask)


ENV_FACTORIES = {
    "info": RandomMaskEnv,
    "ActionMasker": make_mask_method_env,
    "multidiscrete": lambda: RandomMaskEnv(spaces.MultiDiscrete([3, 2]), (3, 2)),
    "multibinary": lambda: RandomMaskEnv(spaces.MultiBinary(3), (2, 2, 2)),
    "normalised info": lambda: VecNormalize(make_vec_env(RandomMaskEnv, 2)),
    "subprocess info": lambda: make_vec_env(
        RandomMaskEnv, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}
    ),
    "subprocess method": lambda: make_vec_env(
        make_mask_method_env, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}
    ),
}


@pytest.mark.parametrize("make_env", ENV_FACTORIES.values(), ids=ENV_FACTORIES)
def test_no_illegal_action_is_taken(Agent, make_env):
    model = Agent("rbf", make_env(), seed=0).learn(334).learn(266, reset_num_timesteps=False)
    assert len(model.experience()) == 600 and not model.experience().masks.all()
    model.env.close()


class PassThrough(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()


class MaskMethod(PassThrough):
    def __init__(self, venv, forbidden_action):
        super().__init__(venv)
        self.forbidden_action = forbidden_action

    def action_masks(self):
        return np.tile(np.arange(4) != self.forbidden_action, (self.num_envs, 1))


class MaskInStepInfos(PassThrough):
    def step_wait(self):
        *outcome, infos = self.venv.step_wait()
        return *outcome, [info | {"action_mask": np.arange(4) != 2} for info in infos]


class MaskInAllInfos(MaskInStepInfos):
    def reset(self):
        self.reset_infos = [{"action_mask": np.arange(4) != 2}] * self.num_envs
        return self.venv.reset()


def make_four_action_env(mask_source=None):
    """Forbids action 0 through `mask_source`, which is "method", "info" or None."""
    env, mask = Counter(), np.arange(4) != 0
    env.action_space = spaces.Discrete(4)
    if mask_source == "info":
        reset, step = env.reset, env.step
        env.reset = lambda **keywords: (reset(**keywords)[0], {"action_mask": mask})
        env.step = lambda action: (*step(action)[:4], {"action_mask": mask})
    return ActionMasker(env, lambda _: mask) if mask_source == "method" else env


@pytest.mark.parametrize(
    ("wrap", "mask_source", "expected"),
    [
        (lambda env: MaskMethod(env, 2), None, {0, 1, 3}),
        (lambda env: VecNormalize(VecMonitor(MaskMethod(PassThrough(env), 2))), None, {0, 1, 3}),
        (lambda env: MaskMethod(MaskMethod(env, 2), 3), None, {0, 1}),
        (lambda env: MaskMethod(env, 2), "method", {1, 3}),
        (lambda env: MaskMethod(env, 2), "info", {1, 3}),
        (lambda env: VecNormalize(MaskInAllInfos(env)), None, {0, 1, 3}),
        (MaskInAllInfos, "method", {1, 3}),
    ],
)
def test_masks_of_every_wrapper_are_applied(wrap, mask_source, expected):
    env = wrap(DummyVecEnv([partial(make_four_action_env, mask_source)] * 2))
    assert set(VPI("rbf", env, seed=0).learn(300).experience().actions) == expected


@pytest.mark.parametrize("mask_source", [None, "method", "info"])
def test_a_wrapper_that_masks_only_step_infos_is_rejected(mask_source):
    env = MaskInStepInfos(DummyVecEnv([partial(make_four_action_env, mask_source)]))
    with pytest.raises(ValueError, match=r"not in reset_infos.*define action_masks\(\) on that wrapper"):
        VPI("rbf", env).learn(10)
    assert len(VPI("rbf", env, use_masking=False).learn(10).experience()) == 10


def test_a_mask_method_in_only_some_envs_is_rejected():
    env = DummyVecEnv([partial(make_four_action_env, "method"), make_four_action_env])
    with pytest.raises(ValueError, match=r"Env 1 has no action_masks\(\)"):
        VPI("rbf", env).learn(10)


def test_evaluations_forward_the_masks():
    model = VPI("rbf", make_mask_method_env(), seed=0).learn(600)
    optimal_return = 7 * np.mean(
        [3 * 4 / 4, 3 * 3 / 4 + 2 / 4, 3 / 2 + 2 / 3 + 1 / 6, 1.5]
    )  # by how many actions are legal
    assert compute_mean_return(model, RandomMaskEnv, 200) == pytest.approx(optimal_return, rel=0.04)
    assert evaluate_with_masks(model, make_vec_env(make_mask_method_env, seed=0), 200)[0] == pytest.approx(
        optimal_return, rel=0.04
    )


def test_targets_maximise_over_legal_actions_on_atoms(Agent):
    model = Agent("rbf", RandomMaskEnv(), seed=0, gamma=0.8).learn(4000)
    mean_max_reward = np.mean([3, 2.75, 7 / 3, 1.5])
    expected = np.arange(4) + 0.8 * mean_max_reward / (1 - 0.8)  # without masks it would be 2.4 higher
    np.testing.assert_allclose(model.q_values(model.experience().observations).mean(axis=0), expected, atol=0.6)


class MaskedTable(TableMDP):
    """The first action is always legal, and the others half of the time."""

    def action_masks(self):
        return np.array([True, *[self.np_random.random() < 0.5] * 2])


def test_tabular_q_matches_dynamic_programming_under_random_masks():
    env = MaskedTable(stochastic=False)
    exact_q = np.zeros_like(env.R)
    for _ in range(300):
        exact_q = env.R + 0.8 * env.P @ (exact_q[:, 0] + exact_q.max(axis=1)) / 2
    assert np.abs(exact_q - env.compute_exact_q(0.8)).mean() > 0.4
    model = VPI("rbf", env, seed=0, gamma=0.8).learn(8000)
    np.testing.assert_allclose(model.q_values(env.list_observations()), exact_q, atol=0.08)


@pytest.fixture(scope="module")
def battery_model():
    return VPI("rbf", make_strict_battery(), seed=0).learn(3000)


def test_without_a_mask_the_policy_uses_the_predicted_mask(battery_model, tmp_path):
    states = battery_model.experience().observations
    is_valid = np.c_[states[:, 1] > 0, np.ones(len(states), bool), states[:, 1] < 10]
    battery_model.save(tmp_path / "m")
    export_onnx(battery_model.policy, tmp_path / "m.onnx")
    greedy = Policy.load(tmp_path / "m").predict(states)[0]
    exported = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["action"], {"observation": states})[0]
    np.testing.assert_array_equal(exported, greedy)
    for actions in (greedy, battery_model.predict(states)[0]):
        assert is_valid[np.arange(len(states)), actions].all()


def test_a_given_mask_overrides_the_predicted_mask_and_an_empty_one_is_rejected(battery_model, tmp_path):
    states = battery_model.experience().observations
    expected_actions = np.arange(len(states)) % 3
    masks = np.eye(3, dtype=bool)[expected_actions]
    export_onnx(battery_model.policy, tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    np.testing.assert_array_equal(
        session.run(["action"], {"observation": states, "action_masks": masks})[0], expected_actions
    )
    for predict in (battery_model.predict, battery_model.policy.predict):
        np.testing.assert_array_equal(predict(states, action_masks=masks)[0], expected_actions)
        assert predict(states[0], action_masks=[0, 0, 1])[0] == 2
        with pytest.raises(ValueError, match="give 3 flags for each"):
            predict(states, action_masks=masks.T)
    masks[5] = False
    with pytest.raises(ValueError, match="allows no action in row 5"):
        battery_model.predict(states, action_masks=masks)
    with pytest.raises(Exception, match="action_masks allows no action"):
        session.run(None, {"observation": states, "action_masks": masks})


def test_an_empty_mask_stops_training_and_keeps_the_transitions():
    model = VPI("rbf", ActionMasker(RandomMaskEnv(), lambda env: env.get_mask() & (env.step_count < 3)), seed=0)
    with pytest.raises(ValueError, match="At step 4, the env's mask allows no action"):
        model.learn(10)
    assert len(model.experience()) == 3


def test_masks_can_be_ignored():
    assert VPI("rbf", Battery(), seed=0, use_masking=False).learn(100).experience().masks is None


def test_a_logged_action_that_its_mask_forbids_is_rejected():
    states = np.zeros((2, 3))
    dataset = Transitions(states, [0, 1], [0, 0], states, [0, 0], extras={"action_masks": [[1, 0, 0], [1, 0, 1]]})
    with pytest.raises(ValueError, match="row 1: that row's mask forbids it"):
        VPI("rbf", Battery()).fit(dataset)
