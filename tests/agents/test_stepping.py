"""No invalid transition is stored, whatever the env and its wrappers reuse, clip or omit."""

import copy
from contextlib import nullcontext

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper, VecFrameStack, VecNormalize

from toys import Counter, Guess, compute_mean_return
from vpi_agents import VPI

pytestmark = pytest.mark.filterwarnings("ignore:.*Monitor")


class ArrayReusingEnv(gym.Wrapper):
    """Returns the same array and the same dict every time."""

    def __init__(self, is_dict_space=False):
        super().__init__(Counter())
        self.array, self.info, self.is_dict_space = np.zeros(2, np.float32), {}, is_dict_space
        if is_dict_space:
            self.observation_space = spaces.Dict(a=self.observation_space, b=self.observation_space)

    def write_observation(self, observation):
        self.array[:] = observation
        return {"a": observation, "b": self.array} if self.is_dict_space else self.array

    def reset(self, **keywords):
        return self.write_observation(self.env.reset(**keywords)[0]), self.info

    def step(self, action):
        observation, *reward_and_flags, _ = self.env.step(action)
        return self.write_observation(observation), *reward_and_flags, self.info


class InfoClearingEnv(ArrayReusingEnv):
    def reset(self, **keywords):
        self.info.clear()
        return super().reset(**keywords)


class StepResultEditor(VecEnvWrapper):
    def __init__(self, venv, edit):
        super().__init__(venv)
        self.edit = edit

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.edit(*self.venv.step_wait())


def drop_final_observations(observation, rewards, dones, infos):
    return observation, rewards, dones, [{"TimeLimit.truncated": info["TimeLimit.truncated"]} for info in infos]


def copy_to_shared_array(observation, *remaining_results, array=np.zeros((1, 2), np.float32)):  # noqa: B008
    array[:] = observation
    return array, *remaining_results


def make_subprocess_env(make_env):
    return SubprocVecEnv([make_env], start_method="fork")


def assert_valid_transitions(model, expected_count):
    """Assert that `model` has stored `expected_count` transitions, in each of which the last feature grows by 1."""
    transitions = model.experience()
    np.testing.assert_allclose(transitions.next_observations[:, -1], transitions.observations[:, -1] + 1, atol=1e-4)
    assert len(transitions) == expected_count and not transitions.terminated.any()


@pytest.mark.parametrize(
    ("make_env", "expected_count"),
    [
        (ArrayReusingEnv, 70),
        (lambda: ArrayReusingEnv(is_dict_space=True), 70),
        (lambda: DummyVecEnv([Counter]), 70),
        (lambda: StepResultEditor(DummyVecEnv([Counter]), copy_to_shared_array), 70),
        (lambda: VecNormalize(DummyVecEnv([Counter])), 70),
        (lambda: DummyVecEnv([ArrayReusingEnv]), 70),
        (lambda: DummyVecEnv([lambda: ArrayReusingEnv(is_dict_space=True)]), 70),
        (lambda: make_subprocess_env(ArrayReusingEnv), 60),
        (lambda: make_subprocess_env(lambda: ArrayReusingEnv(is_dict_space=True)), 60),
        (lambda: DummyVecEnv([InfoClearingEnv]), 70),
        (lambda: VecFrameStack(DummyVecEnv([ArrayReusingEnv]), 3), 70),
        (lambda: VecNormalize(VecFrameStack(make_subprocess_env(ArrayReusingEnv), 3)), 60),
        (lambda: VecFrameStack(DummyVecEnv([Counter]), 3), 70),
        (lambda: VecNormalize(DummyVecEnv([ArrayReusingEnv])), 70),
        (lambda: VecNormalize(DummyVecEnv([Counter]), clip_obs=1), 70),
        (lambda: VecNormalize(VecFrameStack(make_subprocess_env(Counter), 2), clip_obs=1), 70),
        (lambda: StepResultEditor(DummyVecEnv([Counter]), drop_final_observations), 60),
    ],
)
def test_next_state_is_correct_or_its_transition_is_dropped(make_env, expected_count):
    with pytest.warns(UserWarning, match="is not stored") if expected_count < 70 else nullcontext():
        model = VPI("RbfPolicy", make_env(), seed=0).learn(70)
    assert_valid_transitions(model, expected_count)
    assert model.experience().has_successor.sum() == expected_count - 10
    model.get_env().close()


class OneStep(gym.Env):
    """Episodes of one step that sets `x` from 0 to 1, beside a constant part."""

    observation_space = spaces.Dict(capacity=spaces.Box(0, 9, (1,)), x=spaces.Box(0, 1, (1,)))
    action_space = spaces.Discrete(2)

    def __init__(self, reuses_arrays):
        self.reuses_arrays, self.observation = reuses_arrays, {"capacity": np.float32([3]), "x": np.float32([0])}

    def get_observation(self, x):
        self.observation["x"][:] = x
        return dict(self.observation) if self.reuses_arrays else copy.deepcopy(self.observation)

    def reset(self, *, seed=None, options=None):
        return self.get_observation(0), {}

    def step(self, action):
        return self.get_observation(1), 0.0, False, True, {}


@pytest.mark.filterwarnings("ignore:.*is not stored")
@pytest.mark.parametrize("in_subprocess", [False, True])
@pytest.mark.parametrize("reuses_arrays", [False, True])
def test_a_constant_part_is_distinguished_from_an_overwritten_one(reuses_arrays, in_subprocess):
    env = (make_subprocess_env if in_subprocess else lambda make_env: DummyVecEnv([make_env]))(
        lambda: OneStep(reuses_arrays)
    )
    stored = VPI("RbfPolicy", env, seed=0).learn(30).replay_buffer.get_transitions()
    assert stored.next_observations.tolist() == [[3, 1]] * (0 if reuses_arrays and in_subprocess else 30)
    env.close()


@pytest.mark.parametrize("channels_order", ["first", "last"])
@pytest.mark.parametrize("vectorise", [lambda make_env: DummyVecEnv([make_env]), make_subprocess_env])
def test_frames_stack_along_either_axis(vectorise, channels_order):
    def make_env():
        return gym.wrappers.ReshapeObservation(Counter(), (1, 2))

    env = VecFrameStack(vectorise(make_env), 4, channels_order=channels_order)
    assert_valid_transitions(VPI("RbfPolicy", env, seed=0).learn(30), 30)
    env.close()


def test_a_termination_is_kept_without_its_final_observation():
    model = VPI(
        "RbfPolicy",
        StepResultEditor(DummyVecEnv([lambda: gym.make("CartPole-v1")]), drop_final_observations),
        seed=0,
    ).learn(300)
    assert len(model.experience()) == 300 and model.experience().terminated.sum() == model._episode_num > 3


@pytest.mark.filterwarnings("ignore:Other code")
@pytest.mark.parametrize("env_access", ["the model's VecEnv", "the bare env", "a subprocess"])
@pytest.mark.parametrize("timing", ["between two calls", "in a callback"])
def test_evaluating_in_the_training_env_stores_no_invalid_transition(env_access, timing):
    env = make_subprocess_env(ArrayReusingEnv) if env_access == "a subprocess" else ArrayReusingEnv()
    model = VPI("RbfPolicy", env, seed=0)
    evaluation_env = model.get_env() if env_access == "the model's VecEnv" else env
    if timing == "in a callback":
        model.learn(20, EvalCallback(evaluation_env, n_eval_episodes=1, eval_freq=10, verbose=0))
    else:
        evaluate_policy(model.learn(10), evaluation_env, n_eval_episodes=1)
        model.learn(10, reset_num_timesteps=False)
    assert_valid_transitions(model, 18 if env_access == "a subprocess" else 20)
    assert [episode["l"] for episode in model.ep_info_buffer if env_access != "a subprocess"] in ([], [7, 7])
    env.close()


class RandomStartCounter(gym.Env):
    """Updates its state array in place, from a random initial position."""

    observation_space, action_space = spaces.Box(0, 100, (1,)), spaces.Discrete(2)

    def __init__(self):
        self.position = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position[:] = self.np_random.uniform(0, 50)
        return self.position.copy(), {}

    def step(self, action):
        self.position += 1
        return self.position.copy(), 0.0, False, False, {}


def test_evaluation_at_an_episode_boundary_is_detected():
    env = gym.wrappers.TimeLimit(RandomStartCounter(), 5)
    with pytest.warns(UserWarning, match="continues from a reset"):
        model = VPI("RbfPolicy", env, seed=0).learn(30, EvalCallback(env, n_eval_episodes=1, eval_freq=10, verbose=0))
    assert_valid_transitions(model, 30)


def wrap_without_metadata(method):
    return lambda *arguments, **keywords: method(*arguments, **keywords)


class HiddenState(gym.Env):
    """No attribute is ever reassigned, no random number is drawn, and `step` has a decorator without `wraps`."""

    observation_space, action_space = spaces.Box(0, 100, (1,)), spaces.Discrete(2)

    def __init__(self):
        self.state, self.info = {"step_count": 0}, {}

    def reset(self, *, seed=None, options=None):
        self.state["step_count"] = 0
        return np.float32([0]), self.info

    @wrap_without_metadata
    def step(self, action):
        self.state["step_count"] += 1
        return np.float32([self.state["step_count"]]), 0.0, False, False, self.info


VEC_ENV_CALLS = {
    "reset": lambda vec_env, env: vec_env.reset(),
    "step": lambda vec_env, env: vec_env.step(np.array([0])),
    "innermost reset": lambda vec_env, env: vec_env.unwrapped.reset(),
    "env_method reset": lambda vec_env, env: vec_env.env_method("reset"),
    "env_method step": lambda vec_env, env: vec_env.env_method("step", 0),
}
ENV_CALLS = {"env reset": lambda vec_env, env: env.reset(), "env step": lambda vec_env, env: env.step(0)}
WRAPPERS = {
    "plain": lambda env: env,
    "stack": lambda env: VecFrameStack(DummyVecEnv([lambda: env]), 2),
    "subprocess": lambda env: VecNormalize(make_subprocess_env(lambda: env)),
}


@pytest.mark.filterwarnings("ignore:Other code")
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_every_outside_reset_or_step_is_detected(wrapper):
    env = HiddenState()
    model = VPI("RbfPolicy", WRAPPERS[wrapper](env), seed=0)
    for name, call in (VEC_ENV_CALLS | ({} if wrapper == "subprocess" else ENV_CALLS)).items():

        def use_env(local_variables, _, call=call):
            if local_variables["self"].num_timesteps == 3:
                call(local_variables["env"], env)
            return True

        model.replay_buffer.reset()
        call(model.learn(6, use_env).get_env(), env)
        assert_valid_transitions(model.learn(3, reset_num_timesteps=False), 9)
        assert model.experience().observations[:, -1].tolist() == [0, 1, 2] * 3, name
    model.get_env().close()


def test_tuning_the_env_or_stepping_a_copy_causes_no_reset():
    env = Counter(length=100)

    def update_env(local_variables, _):
        local_variables["self"].predict(local_variables["new_obs"])
        env.length += 1 + env.np_random.integers(2)
        copy.deepcopy(env).step(0)
        return True

    model = VPI("RbfPolicy", env, seed=0).learn(10, update_env)
    env.length = 50
    assert model.learn(5, reset_num_timesteps=False).experience().observations[:, 1].tolist() == [*range(15)]


@pytest.mark.filterwarnings("ignore:Other code")
def test_models_that_share_an_env_and_copies_of_a_model_detect_use():
    env = HiddenState()
    first, second = (VPI("RbfPolicy", env, seed=0) for _ in range(2))
    for model in (first, second) * 2:
        model.learn(3, reset_num_timesteps=False)
    duplicate = copy.deepcopy(second)
    duplicate.get_env().envs[0].unwrapped.reset()
    for model in (second, first, duplicate):
        assert_valid_transitions(model.learn(3, reset_num_timesteps=False), 9)
    assert second.experience().observations[-1, 0] == 5


@pytest.mark.parametrize("make_env", [Counter, lambda: DummyVecEnv([Counter]), lambda: make_subprocess_env(Counter)])
def test_a_callback_may_tune_the_env_or_reset_it(make_env):
    def update_or_reset_env(local_variables, _):
        local_variables["env"].env_method("set_wrapper_attr", "length", 1000 + local_variables["self"].num_timesteps)
        if local_variables["self"].num_timesteps == 10:
            local_variables["env"].reset()
        return True

    model = VPI("RbfPolicy", make_env(), seed=0).learn(20, update_or_reset_env)
    assert model.experience().observations[:, 1].tolist() == [*range(10), *range(10)]
    model.get_env().close()


@pytest.mark.parametrize("vectorised", [False, True])
def test_training_adds_nothing_to_the_users_objects(vectorised):
    env = Counter()
    user_env = DummyVecEnv([lambda: env]) if vectorised else env
    VPI("RbfPolicy", user_env).learn(10)
    assert not [name for layer in (env, user_env) for name, value in vars(layer).items() if callable(value)]


def test_a_wrapper_outside_vec_normalize_is_applied_or_rejected():
    def scale_rewards(observation, rewards, *remaining_results):
        return observation, 2 * rewards, *remaining_results

    def shift_observations(observation, *remaining_results):
        return observation + 1, *remaining_results

    model = VPI(
        "RbfPolicy", StepResultEditor(VecNormalize(DummyVecEnv([Counter]), norm_reward=False), scale_rewards)
    ).learn(9)
    assert set(model.experience().rewards) == {2}
    for edit, changed in ((scale_rewards, "rewards"), (shift_observations, "observations")):
        with pytest.raises(ValueError, match=f"changes the {changed} of VecNormalize: put VecNormalize outermost"):
            VPI("RbfPolicy", StepResultEditor(VecNormalize(DummyVecEnv([Counter])), edit)).learn(9)


SCALAR_BOX = spaces.Box(0, 100, (1,))
NONSTANDARD_OBSERVATIONS = {
    "float": (SCALAR_BOX, float),
    "float in a dict": (spaces.Dict(x=SCALAR_BOX), lambda step_count: {"x": float(step_count), "unlisted": None}),
    "list": (spaces.Box(0, 100, (2,)), lambda step_count: [0, step_count]),
    "row": (spaces.Box(0, 100, (2,)), lambda step_count: np.array([[0, step_count]])),
    "0-d array": (spaces.Discrete(9), lambda step_count: np.array(int(step_count))),
}


@pytest.mark.parametrize("vectorised", [False, True])
@pytest.mark.parametrize("name", NONSTANDARD_OBSERVATIONS)
def test_observation_types_that_dqn_accepts_are_accepted(name, vectorised):
    space, to_observation = NONSTANDARD_OBSERVATIONS[name]

    def make_env():
        env = gym.wrappers.TransformObservation(Counter(), lambda observation: to_observation(observation[1]), space)
        return DummyVecEnv([lambda: env]) if vectorised else env

    DQN("MultiInputPolicy" if "dict" in name else "MlpPolicy", make_env(), buffer_size=30).learn(20)
    model = VPI("RbfPolicy", make_env()).learn(20)
    assert_valid_transitions(model, 20)
    assert np.size(model.predict(to_observation(3))[0]) == 1


def test_nested_observations_learn_evaluate_and_save(Agent, tmp_path):
    unit_box = spaces.Box(-1, 1, (1,))
    space = spaces.Dict(a=spaces.Tuple([spaces.Discrete(3), spaces.Dict(x=unit_box)]), b=unit_box)

    def make_env():
        return Guess(copy.deepcopy(space), lambda observation: observation["a"][1]["x"][0] > 0)

    model = Agent("RbfPolicy", make_env(), seed=0).learn(600)
    assert evaluate_policy(model, model.get_env(), 100)[0] >= 0.93
    model.save(tmp_path / "model")
    assert compute_mean_return(Agent.load(tmp_path / "model", make_env()), make_env, 100) >= 0.93
