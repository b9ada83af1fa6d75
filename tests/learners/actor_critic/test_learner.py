"""The actor-critic algorithm, on control tasks with known properties."""

import numpy as np
from gymnasium import spaces
from scipy.linalg import solve_discrete_are

from vpi_agents import VPI, Transitions
from vpi_agents.policy.serialization import BufferRecord


def sample_lqr_transitions(count, state_matrix, control_matrix):
    """Return `count` independent transitions of a linear system, with random actions and unit quadratic costs."""
    rng = np.random.default_rng(0)
    states, actions = rng.uniform(-1, 1, (count, 2)), rng.uniform(-2, 2, (count, 1))
    rewards = -(states**2).sum(axis=1) - actions[:, 0] ** 2
    next_states = states @ state_matrix.T + actions @ control_matrix.T
    return Transitions(states, actions, rewards, next_states, np.zeros(count), np.ones(count))


def test_policy_matches_the_riccati_solution(Agent):
    state_matrix, control_matrix, gamma = np.array([[0.9, 0.1], [0, 0.8]]), np.array([[0], [0.1]]), 0.9
    cost_matrix = solve_discrete_are(gamma**0.5 * state_matrix, gamma**0.5 * control_matrix, np.eye(2), np.eye(1))
    feedback_gain = gamma * np.linalg.solve(
        1 + gamma * control_matrix.T @ cost_matrix @ control_matrix, control_matrix.T @ cost_matrix @ state_matrix
    )
    space_arguments = {"observation_space": spaces.Box(-2, 2, (2,)), "action_space": spaces.Box(-2, 2, (1,))}
    model = Agent("rbf", None, gamma=gamma, seed=0, **space_arguments)
    model.trainer.load_buffer(BufferRecord(sample_lqr_transitions(2000, state_matrix, control_matrix)))
    for _ in range(10):
        model.train()
    states = np.random.default_rng(1).uniform(-0.8, 0.8, (100, 2))
    np.testing.assert_allclose(model.predict(states, deterministic=True)[0], -states @ feedback_gain.T, atol=0.05)


def test_model_advantage_has_a_high_weight_if_the_effect_model_is_accurate():
    model = VPI("rbf", "Pendulum-v1", seed=0).learn(1500)
    model.train()
    assert model.logger.name_to_value["train/learned_atom_weight"] > 0.8
