"""What a model holds after the verdict `kept`: the deployed policy, a verified copy, or no policy."""

import _datasets
import gymnasium as gym
import numpy as np
import pytest
from _families import Family, Hysteresis, Integrator, Sites
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env

from toys import collect_random_transitions
from vpi_agents import VPI, NotCoveredError, Policy, Transitions, estimate_value
from vpi_agents.cli import main
from vpi_agents.export import export_onnx
from vpi_agents.learners import api
from vpi_agents.offline.behavior_cloning import clone_behavior
from vpi_agents.offline.ope.controller_state import append_controller_state, predict_actions_from_history
from vpi_agents.offline.ope.cross_fitting import split_into_folds
from vpi_agents.sparse import SolverError


def simulate_dataset(
    family_type: type[Family], transition_count, epsilon=None, **constants
) -> tuple[Family, Transitions]:
    family = family_type(np.random.default_rng(0))
    assert constants.keys() <= vars(family).keys()
    vars(family).update(constants)
    if epsilon is not None:
        family.epsilon = epsilon
    return family, family.generate_dataset(transition_count, np.random.default_rng(1))


def fit_model(data, action_space=None, **options) -> VPI:
    spaces = {"observation_space": data.infer_observation_space(), "action_space": action_space} if action_space else {}
    return VPI("RbfPolicy", None, seed=0, **spaces).fit(data, **options)


@pytest.mark.parametrize(("family_type", "constants"), [(Integrator, {"dither": 0}), (Hysteresis, {"epsilon": 0})])
def test_controller_with_internal_state_gives_no_policy(family_type, constants, tmp_path):
    family, data = simulate_dataset(family_type, 2000, **constants)
    model = fit_model(data, family.action_space)
    report = model.fit_report
    assert (report.verdict, report.chosen) == ("kept", "none")
    assert "has internal state" in report.reason and "Keep the controller" in report.reason
    assert "integrator or timer" in report.advice and "Value of this policy" not in str(report)

    model.save(tmp_path / "model")
    for loaded in (model, VPI.load(tmp_path / "model")):
        with pytest.raises(ValueError, match=r"no policy.*allow_unproved"):
            loaded.predict(data.observations[0])
    policy = Policy.load(tmp_path / "model")
    for method in (
        policy.predict,
        policy.explore,
        model.explain,
        lambda _: export_onnx(policy, tmp_path / "policy.onnx"),
    ):
        with pytest.raises(ValueError, match=r"no policy.*allow_unproved"):
            method(data.observations[0])

    model.fit(data, allow_unproved=True)
    assert model.fit_report.verdict == "unproved" and len(model.replay_buffer) == 2000
    assert family.action_space.contains(model.predict(data.observations[0])[0])


def test_relay_with_random_actions_is_not_replaced_by_rule_without_dead_band():
    """Given the observation alone, switching appears to have no cost, so a rule with no dead band appears better."""
    family, data = simulate_dataset(Hysteresis, 4000, epsilon=0.03, dead_band=0.6, switching_cost=3)

    def select_action_by_sign(observation):
        return int(observation[0] < 0)

    assert (
        family.estimate_policy_value(lambda x, _: 1 * (x[:, 0] < 0))
        < 2 * family.estimate_policy_value(family.sample_behaviour_actions)
        < 0
    )
    assert fit_model(data).fit_report.chosen == "none"
    with pytest.raises(NotCoveredError):
        estimate_value(select_action_by_sign, data)


@pytest.mark.parametrize("is_rule", [True, False])
def test_verified_copy_must_reproduce_rare_action(is_rule):
    """Never taking the rare action would have an accuracy of 97%."""
    rng = np.random.default_rng(0)
    observations = rng.random((5000, 2))
    actions = (observations[:, 0] if is_rule else rng.random(5000)) > 0.97
    model = fit_model(Transitions(observations, 1 * actions, observations[:, 1], observations, np.ones(5000)))
    assert (model.fit_report.verdict, model.fit_report.chosen) == ("kept", "clone" if is_rule else "none")
    if is_rule:
        assert model.predict([[0.99, 0.5], [0.95, 0.5]])[0].tolist() == [1, 0]


@pytest.mark.parametrize("seed", range(3))
def test_internal_state_is_found_in_three_episodes(seed):
    family = Hysteresis(np.random.default_rng(seed))
    family.epsilon = 0
    report = fit_model(family.generate_dataset(550, np.random.default_rng(seed))).fit_report
    assert report.chosen == "none" and "internal state" in report.reason


def test_repeated_random_actions_are_not_internal_state():
    """The last action predicts the next, but no outcome, so the estimate need not condition on it."""
    model = fit_model(_datasets.collect_random_transitions("CartPole-v1", 0, 3000), allow_unproved=True)
    rng = np.random.default_rng(0)
    dataset = split_into_folds(model.trainer.learner.config, model.experience(), rng)
    clone = clone_behavior(dataset.transitions, dataset.representation.sample, model.policy.actions, rng)
    assert predict_actions_from_history(dataset, clone) is not None
    assert append_controller_state(dataset, clone, rng)[0] is dataset


def test_learn_continues_from_model_with_no_policy():
    data = Transitions(**collect_random_transitions(gym.make("CartPole-v1"), 150))
    model = VPI("RbfPolicy", "CartPole-v1", seed=0).fit(data)
    assert model.fit_report.chosen == "none"
    evaluation = EvalCallback(make_vec_env("CartPole-v1"), n_eval_episodes=1, eval_freq=10, verbose=0)
    model.learn(20, callback=evaluation)
    assert evaluation.last_mean_reward > 0 and model.fit_report is None and model.policy.q.transition_count == 170


def test_fit_command_reports_model_with_no_policy(tmp_path, capsys):
    _, data = simulate_dataset(Integrator, 1000, dither=0)
    np.savez(tmp_path / "pid.npz", **data.get_columns())
    assert main(["fit", str(tmp_path / "pid.npz"), "--logs", str(tmp_path)]) == 0
    assert "Keep the controller" in (tmp_path / "pid_vpi_1" / "report.html").read_text()
    assert main(["export", str(tmp_path / "pid_vpi_1"), str(tmp_path / "policy.onnx")]) != 0
    assert "--allow-unproved" in capsys.readouterr().err and not (tmp_path / "policy.onnx").exists()


@pytest.mark.parametrize("allow_unproved", [False, True])
@pytest.mark.parametrize("full_fit_diverges", [False, True])
def test_diverged_fit_is_reported_as_rejected(monkeypatch, full_fit_diverges, allow_unproved):
    _, data = simulate_dataset(Sites, 2000, premium=2, cost=0.3, noise=0.1, epsilon=0.2)
    original = api.evaluate_policy_by_regression

    def evaluate_or_diverge(context, *arguments):
        if (len(context.trajectories.data) == len(data)) == full_fit_diverges:
            raise SolverError("diverged")
        return original(context, *arguments)

    monkeypatch.setattr(api, original.__name__, evaluate_or_diverge)
    report = fit_model(data, allow_unproved=allow_unproved).fit_report
    assert (report.verdict, report.chosen, report.converged) == ("kept", "none", False) and "rejected" in report.reason
