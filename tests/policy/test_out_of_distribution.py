"""A deployed policy's detection of out-of-distribution observations."""

from dataclasses import replace
from functools import cache

import numpy as np
import onnxruntime
import pytest

from vpi_agents import VPI, Policy, Transitions
from vpi_agents.dictionaries.scaling import RobustMoments
from vpi_agents.export import export_onnx
from vpi_agents.policy.out_of_distribution import OutOfDistributionDetector

FEATURE_NAMES = ["cos", "sin", "inlet", "outlet", "valve", "noise"]


def sample_plant_states(count, seed):
    """Return `count` states: a point on the unit circle, two correlated features, a constant and a noise feature."""
    rng = np.random.default_rng(seed)
    angle, inlet = rng.uniform(0, 2 * np.pi, count), rng.normal(size=count)
    return np.c_[
        np.cos(angle), np.sin(angle), inlet, inlet + rng.normal(0, 0.1, count), np.ones(count), rng.normal(size=count)
    ]


@cache
def fit_plant_policy() -> Policy:
    states = sample_plant_states(2000, 0)
    model = VPI("RbfPolicy", None, seed=0, feature_names=FEATURE_NAMES)
    actions = np.random.default_rng(1).integers(2, size=2000)
    return model.fit(Transitions(states, actions, actions * states[:, :4].sum(axis=1), states, np.ones(2000))).policy


def test_new_states_are_in_distribution_and_outliers_name_their_feature():
    policy, new_states = fit_plant_policy(), sample_plant_states(2000, 1)
    assert policy.unfamiliar(new_states).mean() < 0.02 and policy.unfamiliar(new_states[0]) is False
    assert policy.unfamiliar_inputs(new_states[0]) == []
    for column in range(5):
        shifted_states = new_states.copy()
        shifted_states[:, column] = new_states[:, column].mean() + 5 * (new_states[:, column].std() or 1)
        assert policy.unfamiliar(shifted_states).all()
        assert np.mean([names == [FEATURE_NAMES[column]] for names in policy.unfamiliar_inputs(shifted_states)]) > 0.98


def test_new_combination_of_in_range_values_is_out_of_distribution():
    policy = fit_plant_policy()
    assert policy.unfamiliar_inputs([1, 0, 1, -1, 1, 0]) == ["inlet", "outlet"]
    assert not policy.unfamiliar([1, 0, 1, 1, 1, 0])
    circle_points = sample_plant_states(500, 0)[:, :2]
    detector = OutOfDistributionDetector.fit(
        circle_points, np.zeros(500), np.zeros(2, int), RobustMoments.from_states(circle_points), np.ones(2)
    )
    assert detector.detect_outliers(np.array([[0, 0], [0.6, 0.8]])).tolist() == [True, False]


def test_saved_model_and_onnx_flag_the_same_states_and_store_no_training_state(tmp_path):
    policy, training_states = fit_plant_policy(), sample_plant_states(2000, 0)
    states = training_states + np.random.default_rng(2).normal(0, 0.15, training_states.shape) * [1, 1, 2, 2, 0.5, 1]
    flags = policy.unfamiliar(states)
    policy.save(tmp_path / "model")
    export_onnx(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert 0.1 < flags.mean() < 0.9
    np.testing.assert_array_equal(session.run(["unfamiliar"], {"observation": states})[0], flags)
    np.testing.assert_array_equal(Policy.load(tmp_path / "model").unfamiliar(states), flags)
    detector = policy.q.ood_detector
    assert (
        detector.compute_squared_distances(training_states).min() > 1e-4
        and not np.isin(np.r_[detector.low, detector.high], training_states).any()
    )


def test_error_for_a_model_without_a_detector_names_the_fix():
    older_policy = Policy(fit_plant_policy().observation_space, fit_plant_policy().action_space)
    older_policy.set_q(replace(fit_plant_policy().q, ood_detector=None))
    with pytest.raises(ValueError, match="fit or train it again"):
        older_policy.unfamiliar(np.zeros(6))
