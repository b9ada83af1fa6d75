"""Datasets that violate an assumption of off-policy evaluation, checked against their simulators' true values."""

from dataclasses import replace

import numpy as np
import pytest
from _families import Catastrophe, Delay, Drift, Family, Nothing, Pendulum, Sites, Wear

from vpi_agents import VPI, NotCoveredError, Transitions, estimate_value
from vpi_agents.dictionaries import leaves
from vpi_agents.offline.behavior_cloning import clone_behavior
from vpi_agents.offline.ope import cross_fitting
from vpi_agents.offline.ope.diagnostics import CandidateValidator
from vpi_agents.offline.ope.doubly_robust import DoublyRobustEstimator


def create_family(family_type: type[Family], epsilon=None, **constants) -> Family:
    family = family_type(np.random.default_rng(0))
    assert constants.keys() <= vars(family).keys()
    vars(family).update(constants)
    if epsilon is not None:
        family.epsilon = epsilon
    return family


def simulate_dataset(family: Family, transition_count, seed=0) -> Transitions:
    return family.generate_dataset(transition_count, np.random.default_rng(seed))


def create_drift_family() -> Drift:
    family = Drift(np.random.default_rng(0))
    family.demand_drop, family.epsilon = 0.7, 0.5
    return family


def simulate_demand_drop():
    """Return a dataset from before the change, and one from after it."""
    before, after = create_drift_family(), create_drift_family()
    before.change_point, after.change_point = 1, 0
    return simulate_dataset(before, 1500, seed=1), simulate_dataset(after, 1500, seed=0)


def fit_model(data, **options) -> VPI:
    return VPI("RbfPolicy", None, seed=0).fit(data, **options)


def compute_true_gain(family: Family, model):
    return family.estimate_policy_value(family.wrap_model(model)) - family.estimate_policy_value(
        family.sample_behaviour_actions
    )


def test_delayed_cost_is_detected():
    data = simulate_dataset(create_family(Delay, lag=5, cost=2, epsilon=0.6), 2000)
    report = fit_model(data).fit_report
    assert report.verdict == "kept" and "delayed effects" in report.reason and "pending" in report.advice
    with pytest.warns(UserWarning, match="delayed effects"):
        gain = estimate_value(lambda _: 1, data).gain
    assert gain.low < 0.7 * (100 - 2 * 100 * 0.99**5) < gain.high < 0.7 * 100  # the reward without its delayed cost


def test_policy_that_drifts_out_of_support_requires_allow_unproved():
    data = simulate_dataset(create_family(Wear, heating=0.02, cooling=0.03), 2000)
    report = fit_model(data).fit_report
    assert (report.verdict, report.chosen) == ("kept", "none") and "leave the logged states" in report.reason

    unproved_model = fit_model(data, allow_unproved=True)
    assert unproved_model.fit_report.verdict == "unproved" and unproved_model.predict(data.observations)[0].mean() > 0.8
    with pytest.raises(NotCoveredError, match="leave the logged states"):
        estimate_value(lambda _: 1, data)


def test_recovery_check_rejects_policy_that_moves_further_out_of_support():
    """Both policies cool in a narrow band of the logged range, so their mean heat is equal. Only one cools above it."""
    family = create_family(Wear, heating=0.017, cooling=0.038)
    data = simulate_dataset(family, 3000)
    model = VPI("RbfPolicy", None, seed=0).fit(data, allow_unproved=True)
    rng = np.random.default_rng(0)
    dataset = cross_fitting.split_into_folds(model.trainer.learner.config, model.experience(), rng)
    clone = clone_behavior(dataset.transitions, dataset.representation.sample, model.policy.actions, rng)
    estimator = DoublyRobustEstimator(dataset, clone)
    validator = CandidateValidator(estimator, None, ["heat", "load"], has_internal_state=False)
    failed_checks = []
    for band_upper_bound in (0.16, 10):
        in_band = leaves.Leaf(
            0, {leaves.ThresholdTest(0, 0.13): True, leaves.ThresholdTest(0, band_upper_bound): False}
        )
        band = leaves.LeafAtoms.from_leaves([in_band, leaves.Leaf(1, {})])
        q = replace(
            model.policy.q, atoms=band, weights=np.array([[2.0, 0], [0, 1]]), action_support=None, behaviour=None
        )
        failed_checks.append(validator.evaluate_candidate("greedy", [q]).failed_check)
    assert "drives heat higher" in failed_checks[0].reason and failed_checks[1] is None


def test_few_random_pendulum_episodes_give_no_policy():
    report = fit_model(simulate_dataset(create_family(Pendulum), 800)).fit_report
    assert (report.verdict, report.chosen) == ("kept", "none")


def test_one_large_loss_rejects_gain_and_advice_bounds_unobserved_loss_rate():
    data = simulate_dataset(create_family(Catastrophe, risk=0, epsilon=0.2), 2000)
    risky_indices = np.flatnonzero(data.actions)
    report = fit_model(data).fit_report
    loss_period = int(report.advice.split("1 in ")[1].split()[0])
    assert report.verdict == "better" and len(risky_indices) / 6 < loss_period <= len(risky_indices) / 3
    report = fit_model(replace(data, rewards=data.rewards - 60 * (np.arange(2000) == risky_indices[50]))).fit_report
    assert report.verdict == "kept"


def test_site_premium_does_not_confound_gain_and_representation_is_selected_once(monkeypatch):
    calls = []
    original = cross_fitting.select_representation
    monkeypatch.setattr(cross_fitting, original.__name__, lambda *arguments: calls.append(1) or original(*arguments))
    monkeypatch.delattr(f"vpi_agents.learners.base.{original.__name__}")
    family = create_family(Sites, premium=2, cost=0.3, noise=0.1, epsilon=0.2)
    model = fit_model(simulate_dataset(family, 4000))
    report, gain = model.fit_report, compute_true_gain(family, model)
    assert report.verdict == "better" and gain > 12 and report.gain.low < gain < report.gain.high and len(calls) == 1


def test_change_point_is_detected_and_refit_uses_only_new_transitions():
    before, after = simulate_demand_drop()
    report = fit_model(Transitions.concatenate([before, after])).fit_report
    assert report.verdict == "kept" and "the reward differs before and after about row 1,500" in report.reason

    model, changed_family = fit_model(before), create_drift_family()
    running_gain = compute_true_gain(changed_family, model)
    report = model.fit(after).fit_report
    assert "new rows disagree" in report.reason and (report.rows, len(model.replay_buffer)) == (1500, 3000)
    assert report.gain.low < compute_true_gain(changed_family, model) - running_gain < report.gain.high
    assert report.logged_value == pytest.approx(
        changed_family.estimate_policy_value(changed_family.sample_behaviour_actions), abs=15
    )


def test_estimate_uses_only_transitions_after_change_point():
    before, after = simulate_demand_drop()
    with pytest.warns(UserWarning, match="only the 1,500 rows since"):
        estimate = estimate_value(lambda _: 2, Transitions.concatenate([before, after]))
    assert estimate.low < create_drift_family().estimate_policy_value(lambda x, _: np.full(len(x), 2)) < estimate.high


def test_refit_without_change_point_uses_all_transitions():
    family = create_family(Nothing)
    report = fit_model(simulate_dataset(family, 1000)).fit(simulate_dataset(family, 1000, seed=1)).fit_report
    assert report.rows == 2000 and "disagree" not in report.reason
