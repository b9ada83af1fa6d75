import time
from collections import deque

import gymnasium as gym
import numpy as np
import pytest

from toys import OneState, sample_observations
from vpi_agents.evaluation import Evaluator
from vpi_agents.experiments.race import BenchmarkConfig, BenchmarkRun, Entrant
from vpi_agents.experiments.tasks import Task
from vpi_agents.experiments.timed_evaluation import PolicySnapshot, TimedEvalCallback


class ActionRewardEnv(OneState):
    """Episodes of one step, whose reward is the action."""

    seeds = None

    def reset(self, *, seed=None, options=None):
        self.seeds.append(seed)
        return super().reset(seed=seed)

    def step(self, action):
        return self.observation, float(action), True, False, {}


class ScriptedModel:
    """A model with a fake clock: a step takes 1 second and a prediction 1,000. `choose_action(steps, calls)` acts."""

    def __init__(self, choose_action):
        self.choose_action = choose_action
        self.num_timesteps = self.clock = self.call_count = 0
        self.ep_info_buffer = deque()

    def get_vec_normalize_env(self):
        return None

    def predict(self, observations, deterministic):
        self.clock, self.call_count = self.clock + 1000, self.call_count + 1
        return np.full(len(observations), self.choose_action(self.num_timesteps, self.call_count)), None

    def get_parameters(self):
        return self.num_timesteps

    def set_parameters(self, steps):
        self.num_timesteps = steps

    def learn(self, total_timesteps, callback):
        callback.init_callback(self)
        while self.num_timesteps < total_timesteps:
            self.num_timesteps, self.clock, self.call_count = self.num_timesteps + 1, self.clock + 1, 0
            if not callback.on_step():
                break


@pytest.fixture
def run_timed_training(monkeypatch):
    def train_scripted_model(choose_action, **kwargs):
        model, ActionRewardEnv.seeds = ScriptedModel(choose_action), []
        monkeypatch.setattr(time, "process_time", lambda: model.clock)
        return TimedEvalCallback(Evaluator(ActionRewardEnv), 1.0, **kwargs).train_and_evaluate(model, 700)

    return train_scripted_model


def test_evaluation_grid_is_geometric_and_cpu_time_excludes_evaluation(run_timed_training):
    timing = run_timed_training(lambda steps, _: 400 <= steps < 650)
    assert [point["steps"] for point in timing.evaluations] == [250, 300, 360, 432, 519, 623, 700]
    assert (timing.steps_to_solve, timing.seconds_to_solve, timing.cpu_seconds) == (432, 432, 700)
    assert timing.final_return < timing.threshold
    assert len(set(ActionRewardEnv.seeds)) == len(ActionRewardEnv.seeds) == 7 * 20 + 100 + 100


def test_unconfirmed_evaluation_does_not_count_as_solved(run_timed_training):
    assert run_timed_training(lambda _, calls: calls == 1).steps_to_solve is None


def test_episode_seeds_stay_unique_with_a_larger_episode_count(run_timed_training):
    run_timed_training(lambda steps, _: steps >= 400, episode_count=200)
    assert len(set(ActionRewardEnv.seeds)) == len(ActionRewardEnv.seeds) == 7 * 20 + 200 + 200


def test_best_policy_is_reevaluated_on_the_final_episodes(run_timed_training):
    def choose_action(steps, calls):
        if steps == 360:
            return 0.9 if calls == 1 else 0.6
        return 0.5

    timing = run_timed_training(choose_action, score_best=True)
    assert (timing.best_return, timing.final_return) == pytest.approx((0.6, 0.5))
    assert ActionRewardEnv.seeds[-100:] == ActionRewardEnv.seeds[-200:-100]
    assert run_timed_training(choose_action).best_return is None


@pytest.mark.parametrize("algo", ["vpi", "a2c"])
def test_snapshot_restores_the_greedy_policy(algo):
    """A2C runs under VecNormalize on this task."""
    run = BenchmarkRun(Task("Acrobot-v1"), Entrant(algo), 0, BenchmarkConfig())
    model = run.build_model().model.learn(300)
    observations = sample_observations("Acrobot-v1")

    def predict_actions():
        normalizer = model.get_vec_normalize_env()
        normalized = normalizer.normalize_obs(observations) if normalizer else observations
        return model.predict(normalized, deterministic=True)[0].tolist()

    expected_actions, snapshot = predict_actions(), PolicySnapshot(model)
    model.learn(700, reset_num_timesteps=False)
    assert predict_actions() != expected_actions
    snapshot.restore_policy()
    assert predict_actions() == expected_actions


def test_training_stops_when_solved_or_at_max_timesteps(run_timed_training):
    assert run_timed_training(lambda steps, _: steps > 280, stop_when_solved=True).steps == 300
    assert run_timed_training(lambda *_: 0, max_timesteps=333).evaluations[-1]["steps"] == 333


def test_default_episode_cap_ends_a_task_without_a_time_limit():
    evaluator = Evaluator(lambda: gym.make("CliffWalking-v1"), pool_size=2)
    assert (
        evaluator.run_episodes(ScriptedModel(lambda *_: 0), [0, 1])[1].tolist() == [2000, 2000]
        and evaluator.capped_episode_count == 2
    )
