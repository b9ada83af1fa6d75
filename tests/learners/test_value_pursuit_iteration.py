"""Value Pursuit Iteration and fitted Q-iteration, against reference implementations and exact values."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge, orthogonal_mp

from toys import TableMDP
from vpi_agents import Transitions
from vpi_agents.dictionaries import RBF, Features
from vpi_agents.learners import VPILearner, VPISettings
from vpi_envs import CorruptedChain


def make_learner(dictionary, feature_count, action_count, preset=None, **overrides):
    settings = VPISettings(**VPISettings.presets.get(preset, {}) | overrides)
    return VPILearner(dictionary, np.zeros(feature_count, int), action_count, settings)


def sample_iid_transitions(seed=0, count=300, feature_count=12, noise_std=0.1):
    """Return `count` independent transitions with two actions, whose rewards depend on features 0 and 1."""
    rng = np.random.default_rng(seed)
    states, actions = rng.uniform(-1, 1, (count, feature_count)), rng.integers(2, size=count)
    rewards = states[:, 0] * (2 * actions - 1) + 0.5 * states[:, 1] + noise_std * rng.normal(size=count)
    next_states = np.clip(0.9 * states + 0.3 * rng.normal(size=(count, feature_count)), -1, 1)
    return Transitions(states, actions, rewards, next_states, np.zeros(count, bool))


def build_state_action_features(states, actions):
    """Return (n, 2 * d) features: each of `states` (n, d) in the block of its action, and zeros in the other."""
    return np.hstack([states * (actions == action)[:, None] for action in range(2)])


def test_paper_preset_matches_a_reference_implementation_of_algorithm_1():
    """The reference uses scikit-learn's OMP on explicit state-action atoms, with the truncated Q as the only link."""
    data, gamma, count = sample_iid_transitions(), 0.5, 300
    max_value = np.abs(data.rewards).max() / (1 - gamma)
    states = np.r_[data.observations, data.next_observations]
    # Shape: (actions, states, atoms).
    atoms = np.stack([build_state_action_features(states, np.full(2 * count, action)) for action in range(2)])
    expected_q = np.zeros((2, 2 * count))
    for _ in range(4):
        targets = data.rewards + gamma * expected_q[:, count:].max(axis=0).clip(-max_value, max_value)
        features = atoms[data.actions, np.arange(count)]
        norms = np.linalg.norm(features, axis=0)
        path = orthogonal_mp(features / norms, targets, n_nonzero_coefs=10, return_path=True) / norms[:, None]
        errors = (((features @ path).clip(-max_value, max_value) - targets[:, None]) ** 2).mean(axis=0)
        penalties = errors.min() * np.arange(1, 11) * np.log(count) / count
        expected_q = atoms @ path[:, np.argmin(errors + penalties)]
        atoms = np.dstack([atoms, expected_q.clip(-max_value, max_value)])
    learner = make_learner(Features(np.asarray), 12, 2, "paper", gamma=gamma, iterations=4, links=(), max_atoms=19)
    np.testing.assert_allclose(learner.fit(data).q.compute_scores(states), expected_q, atol=1e-8)


@pytest.mark.parametrize("count", [300, 15], ids=["overdetermined", "underdetermined"])
def test_fqi_preset_matches_iterated_ridge_regression(count):
    data = sample_iid_transitions(count=count)
    scales, next_values = 2 ** np.ceil(np.log2(np.abs(data.observations).max(axis=0))), np.zeros(count)
    features = build_state_action_features(data.observations / scales, data.actions)
    for _ in range(5):
        ridge = Ridge(0.01, fit_intercept=False).fit(features, data.rewards + 0.5 * next_values)
        expected_q = [
            ridge.predict(build_state_action_features(data.next_observations / scales, np.full(count, action)))
            for action in range(2)
        ]
        next_values = np.max(expected_q, axis=0).clip(*np.abs(data.rewards).max() * np.array([-2, 2]))
    fit = make_learner(Features(np.asarray), 12, 2, "fqi", gamma=0.5, iterations=5).fit(data)
    np.testing.assert_allclose(fit.q.compute_scores(data.next_observations), expected_q, atol=2e-3)


@pytest.mark.parametrize("selection", ["penalty", "validation"])
def test_model_selection_excludes_irrelevant_atoms(selection):
    learner = make_learner(Features(np.asarray), 400, 2, "paper", gamma=0, iterations=1, selection=selection, penalty=4)
    fit = learner.fit(sample_iid_transitions(feature_count=400))
    assert fit.statistics["atoms_available"] == 800 and 4 <= fit.statistics["atoms_chosen"] <= 8
    np.testing.assert_allclose(fit.q.compute_scores(np.eye(400)[:2]), [[-1, 0.5], [1, 0.5]], atol=0.06)


@pytest.mark.parametrize("link", ["sigmoid", "residual", np.square])
def test_link_functions_fit_targets_outside_the_span_of_the_dictionary(link):
    states = np.random.default_rng(0).uniform(0, 1, (400, 1))
    rewards = states[:, 0] ** 2 if link is np.square else np.tanh(8 * (states[:, 0] - 0.5))
    data = Transitions(states, np.zeros(400, int), rewards, states, np.ones(400, bool))
    affine_dictionary = Features(lambda x: np.c_[x, np.ones(len(x))])
    baseline_fit, link_fit = (
        make_learner(affine_dictionary, 1, 1, "paper", gamma=0.5, iterations=4, links=links).fit(data)
        for links in ((), [link])
    )
    baseline_error, link_error = (np.std(fit.q.compute_scores(states)[0] - rewards) for fit in (baseline_fit, link_fit))
    assert link_error < 0.3 * baseline_error and link_fit.statistics["learned_atoms"] > 0


def test_truncated_q_becomes_a_learned_atom_if_truncation_is_active():
    states = np.linspace(-1, 1, 400)[:, None]
    data = Transitions(states, np.zeros(400, int), (4 * states[:, 0]).clip(-1, 1), states, np.ones(400, bool))
    baseline_q, extended_q = (
        make_learner(Features(np.asarray), 1, 1, "paper", gamma=0, links=(), learned_atoms=is_enabled).fit(data).q
        for is_enabled in (False, True)
    )
    baseline_error, extended_error = (np.std(q.compute_scores(states) - data.rewards) for q in (baseline_q, extended_q))
    assert extended_q.learned_atoms and extended_error < 0.3 * baseline_error


@pytest.mark.parametrize("preset", ["fqi", "paper"])
def test_callable_data_source_is_sampled_once_per_iteration(preset):
    env, rng, state_batches = TableMDP(1, observation_type="box"), np.random.default_rng(0), []

    def sample_transitions():
        state_batches.append(states := rng.integers(6, size=3000))
        actions = rng.integers(3, size=3000)
        next_states = rng.multinomial(1, env.P[states, actions]).argmax(axis=1)
        return Transitions(
            env.points[states], actions, env.R[states, actions], env.points[next_states], np.zeros(3000), np.ones(3000)
        )

    q = make_learner(RBF(20), 2, 3, preset, gamma=0.7, iterations=25).fit(sample_transitions, rng=rng).q
    assert len(state_batches) == 25
    np.testing.assert_allclose(q(env.points).T, env.compute_exact_q(0.7), rtol=0.05)


@pytest.mark.parametrize("noise_feature_count", [100, 1000])
def test_default_settings_ignore_irrelevant_features(noise_feature_count):
    chain = CorruptedChain(noise_feature_count)
    data = Transitions(**chain.sample(2000, 100) | {"actions": np.zeros(2000, int)})
    q = make_learner(Features(np.asarray), 6 + noise_feature_count, 1, gamma=0.9, iterations=60).fit(data).q
    assert chain.value_error(lambda states: q(states)[0]) < 0.4
