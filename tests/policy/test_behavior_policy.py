"""Models of format 4 that cloned a stochastic behaviour policy, on observations 0 to 5 with no learnable reward."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from vpi_agents import VPI, Policy, Transitions, estimate_value
from vpi_agents.export import export_onnx

FORMAT_4_DIRECTORY = Path(__file__).parent / "formats" / "4"
OBSERVATIONS = np.arange(6, dtype=np.float32)[:, None]
RELEASED_DETERMINISTIC_ACTIONS = {
    "drawn_choice": [2, 0, 0, 2, 0, 2],
    "drawn_box": [0.89, -0.68, -0.23, 0.18, 0.56, 0.74],
}


def load_seeded_policy(name) -> Policy:
    policy = Policy.load(FORMAT_4_DIRECTORY / name)
    policy.rng = np.random.default_rng(0)
    return policy


@pytest.mark.parametrize(("name", "expected"), RELEASED_DETERMINISTIC_ACTIONS.items())
def test_deterministic_actions_match_the_release_also_in_onnx(name, expected, tmp_path):
    policy = load_seeded_policy(name)
    export_onnx(policy, tmp_path / "policy.onnx")
    exported = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["action"], {"observation": OBSERVATIONS})[0]
    for actions in (policy.predict(OBSERVATIONS, deterministic=True)[0], exported):
        np.testing.assert_allclose(actions.ravel(), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "options"),
    [("drawn_choice", {}), ("drawn_choice", {"action_masks": [[True, False, True]] * 20_000}), ("drawn_box", {})],
)
def test_explore_samples_like_predict_and_returns_that_probability(name, options):
    policy = load_seeded_policy(name)
    observations = np.zeros((20_000, 1))
    predicted = policy.predict(observations, **options)[0].ravel()
    explored, propensities = policy.explore(observations, share=0, **options)
    frequencies = np.array([np.mean(predicted == action) for action in explored[:200].ravel()])
    assert len(set(explored.ravel())) > 1
    np.testing.assert_allclose(propensities[:200], frequencies, atol=4 * np.sqrt(frequencies.max() / len(predicted)))


def test_propensity_includes_the_uniform_exploration_term():
    actions, propensities = load_seeded_policy("drawn_choice").explore(np.zeros((20_000, 1)), share=0.5)
    np.testing.assert_allclose(propensities, np.bincount(actions)[actions] / len(actions), atol=0.015)


def test_estimate_value_follows_the_distribution_of_predict():
    rng, policy = np.random.default_rng(0), load_seeded_policy("drawn_choice")
    observations, actions = OBSERVATIONS[rng.integers(6, size=3000)], rng.integers(3, size=3000)
    data = Transitions(observations, actions, 1.0 * (actions == 1), observations, np.ones(3000))
    expected = np.mean(policy.predict(observations.repeat(10, axis=0))[0] == 1)  # no deterministic sample is action 1
    assert expected > 0.2 and estimate_value(policy, data).value == pytest.approx(expected, abs=0.02)


def test_separately_loaded_models_sample_independently():
    assert len({int(VPI.load(FORMAT_4_DIRECTORY / "drawn_choice").predict([0.0])[0]) for _ in range(25)}) > 1
