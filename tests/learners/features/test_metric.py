"""Metric learning from the gradients of the Q-function."""

import numpy as np

from vpi_agents import Transitions
from vpi_agents.learners.features.metric import build_projected_scaler, compute_gradient_outer_product
from vpi_agents.learners.features.representation import draw_sample


def make_sample(states):
    zeros = np.zeros(len(states), int)
    data = Transitions(states, zeros, zeros, states, zeros)
    return draw_sample(data, np.zeros(states.shape[1], int), np.random.default_rng(0))


def test_gradient_outer_product_sums_normalized_value_and_advantage_terms():
    sample = make_sample(np.random.default_rng(0).normal(size=(200, 4)) * [1, 10, 1, 1])

    def compute_q_values(states):
        scaled_states = states / sample.moments.scale
        values = 3 * scaled_states[:, 0] + 4 * scaled_states[:, 1]
        return np.array([values + scaled_states[:, 2], values - scaled_states[:, 2]])

    expected = np.outer([3, 4, 0, 0], [3, 4, 0, 0]) / 25 + np.diag([0, 0, 1, 0])
    outer_product = compute_gradient_outer_product(compute_q_values, sample, np.arange(4))
    np.testing.assert_allclose(outer_product, expected, atol=1e-9)


def test_projected_scaler_recovers_the_gradient_direction():
    def compute_q_values(states):
        return np.sin(states[:, 0] - states[:, 1] / 100)[None]

    sample = make_sample(np.random.default_rng(0).normal(size=(500, 3)) * [1, 100, 1])
    states, scaler = sample.states, sample.inputs
    outer_product = compute_gradient_outer_product(compute_q_values, sample, np.arange(3))
    projected_scaler = build_projected_scaler(scaler, states, outer_product + 0.01 * np.eye(3))
    principal_direction = projected_scaler.projection_matrix[:, projected_scaler.relevance.argmax()]
    np.testing.assert_allclose(np.abs(principal_direction / principal_direction[0]), [1, 1, 0], atol=0.1)
    assert principal_direction[0] * principal_direction[1] < 0 and projected_scaler.relevance.max() > 0.9
    round_trip = projected_scaler.invert_transform(projected_scaler.transform_states(states)[0])[0]
    np.testing.assert_allclose(round_trip, scaler.standardize_states(states)[0, :3])
