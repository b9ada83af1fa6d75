import io

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from toys import Guess, OneState, compute_mean_return
from vpi_agents import VPI, ExplainCallback, Transitions
from vpi_envs import Heaters


def test_informative_features_have_the_highest_relevance(Agent):
    names = ["x", "speed", "$angle", "spin", *(f"noise{i}" for i in range(100))]
    explanation = Agent("RbfPolicy", "vpi_envs/NoisyCartPole-v0", seed=0, feature_names=names).learn(1000).explain()
    assert explanation.relevance.sum() == pytest.approx(1) and explanation.relevance[:4].sum() >= 0.8
    assert "$angle" in str(explanation) and explanation.n_atoms > 10
    axes = explanation.figure().axes[0]
    assert [axes.get_xlabel(), axes.get_ylabel()] == [names[i] for i in np.argsort(-explanation.relevance)[:2]]


def test_atoms_are_described_in_original_units():
    env = Guess(gym.spaces.Box(1000, 2000, (1,)), lambda level: level[0] > 1500)
    model = VPI("TilePolicy", env, seed=0, feature_names=["level"], trend=False, max_inputs=1).learn(500)
    rules = [model.policy.q.atoms.describe(atom, ["level"]) for atom in range(len(model.policy.q.atoms))]
    assert sorted(term.description for term in model.explain().terms) == sorted(rules)
    levels = np.linspace(1000, 2000, 50)
    for rule, atom in zip(rules, model.policy.q.atoms(levels[:, None]).T, strict=True):
        if rule == "a constant":
            assert not np.ptp(atom)
            continue
        low, _, _, _, high = rule.split()
        assert ((atom > 0) != ((float(low) <= levels) & (levels < float(high)))).sum() <= 1  # the text is rounded


@pytest.mark.parametrize(
    ("policy", "env"),
    [("wavelets+fourier", "MountainCar-v0"), ("rbf", "Blackjack-v1"), ("rbf", "FrozenLake-v1"), ("rbf", OneState())],
)
def test_every_model_type_can_be_explained_after_loading(policy, env):
    VPI(policy, env, seed=0).learn(300).save(file := io.BytesIO())
    explanation = VPI.load(file).explain()
    assert explanation.relevance.sum() == pytest.approx(1) and all(term.description for term in explanation.terms)
    explanation.figure().savefig(io.BytesIO())


def test_callback_logs_figures_and_does_not_affect_training(tmp_path):
    model = VPI("RbfPolicy", "CartPole-v1", seed=0, tensorboard_log=tmp_path).learn(800, ExplainCallback())
    images = EventAccumulator(str(tmp_path / "VPI_1")).Reload().Images("explain/value_and_policy")
    assert [image.step for image in images] == [329, 800]
    np.testing.assert_array_equal(
        model.policy.q.weights, VPI("RbfPolicy", "CartPole-v1", seed=0).learn(800).policy.q.weights
    )


def parse_rules(texts, names, actions):
    """Convert the printed rules to a policy function, independently of the package."""

    def act(observation):
        for text in texts:
            condition, action = text.removeprefix("if ").split(": ")
            if condition == "otherwise" or eval(condition, dict(zip(names, observation, strict=True))):
                return actions.index(action)

    return act


@pytest.mark.parametrize(
    ("env_id", "names", "actions", "min_return"),
    [
        ("MountainCar-v0", ["position", "velocity"], ["left", "coast", "right"], -115),
        ("vpi_envs/Battery-v0", ["hour", "charge", "price"], ["sell", "wait", "buy"], None),
    ],
)
@pytest.mark.slow
def test_twelve_printed_rules_exceed_the_baseline_return(env_id, names, actions, min_return):
    model = VPI("RbfPolicy", env_id, seed=0, feature_names=names, action_names=actions).learn(10_000)
    explanation = model.explain(env=env_id)
    rules = explanation.rules
    rule_return = compute_mean_return(parse_rules(list(rules), names, actions), lambda: gym.make(env_id), 50)
    min_return = min_return or compute_mean_return(gym.make(env_id).unwrapped.rule, lambda: gym.make(env_id), 50)
    assert (
        len(rules) <= 12 and rule_return > min_return and rules.earnings.rules == pytest.approx(rule_return, rel=0.06)
    )
    assert rules.agreement > 0.7 and str(explanation).startswith(str(rules))
    axes = explanation.figure(names[1], 0).axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel()) == (names[1], names[0])
    with pytest.raises(ValueError, match=f"no input 'colour'.*{names[0]}"):
        explanation.figure("colour")


def test_known_rule_is_recovered_and_counterfactual_finds_its_threshold():
    env = Guess(gym.spaces.Box(1000, 2000, (2,)), lambda observation: observation[1] > 1500)
    model = VPI("RbfPolicy", env, seed=0, feature_names=["idle", "level"], action_names=["shut", "open"]).learn(1500)
    act = parse_rules(list(model.explain(max_rules=2).rules), ["idle", "level"], ["shut", "open"])
    assert [act([1200, level]) for level in (1000, 1460, 1540, 2000)] == [0, 0, 1, 1]
    decision = model.explain([1200, 1300])
    (change,) = decision.changes
    assert decision.action == 0 and next(iter(decision.values)) == "shut" and "follows the rule" in str(decision)
    assert change.startswith("if level were") and abs(float(change.split()[3].rstrip(":")) - 1500) < 40


@pytest.mark.parametrize("declared", ["multidiscrete", "box"])
def test_rules_predict_actions_with_several_components(declared):
    env = gym.wrappers.TimeLimit(Heaters(2, declared), 10)
    model = VPI("RbfPolicy", env, seed=0).learn(800)
    rules = model.explain(env=env).rules
    assert env.action_space.contains(rules.predict(np.zeros(2))[0]) and 0 < len(rules) <= 12
    assert rules.earnings.rules > 1.5 * rules.earnings.policy and "action [" in str(model.explain(np.zeros(2)))


def test_departures_locate_the_suboptimal_behaviour():
    """The behaviour policy pumps above 0.5 in any weather, but pumping in rain is never optimal."""
    rng = np.random.default_rng(0)
    level, weather = rng.random(6000), rng.choice(["rain", "sun", "snow"], 6000)
    pumps = np.where(rng.random(6000) < 0.2, rng.random(6000), level) > 0.5
    reward = pumps * np.where(weather == "rain", -1, level - 0.5)
    table = pd.DataFrame(
        {"level": level, "weather": weather, "action": np.where(pumps, "pump", "idle"), "reward": reward}
    )
    explanation = VPI("RbfPolicy", None, seed=0).fit(table, ends="every-row").explain()
    assert explanation.departures.share == pytest.approx(1 / 6, abs=0.05)
    assert "weather is rain" in explanation.departures.lines[0] and "idle in place of pump" in str(explanation)


def test_features_are_ranked_by_permutation_importance():
    """The behaviour policy depends on feature 1, and weakly on 2. Feature 0 shifts the reward of every action."""
    rng = np.random.default_rng(0)
    states = rng.normal(size=(3000, 18))
    actions = np.where(rng.random(3000) < 0.3, rng.integers(2, size=3000), states[:, 1] + 0.4 * states[:, 2] > 0)
    rewards = 10 * states[:, 0] + (2 * actions - 1) * 3 * (states[:, 1] + 0.4 * states[:, 2])
    model = VPI("RbfPolicy", None, seed=0).fit(Transitions(states, actions, rewards, states, np.ones(3000)))
    explanation, original_actions, change_rates = model.explain(), model.predict(states)[0], []
    for feature_index in range(18):
        shuffled = states.copy()
        shuffled[:, feature_index] = rng.permutation(states[:, feature_index])
        change_rates.append(np.mean(model.predict(shuffled)[0] != original_actions))
    np.testing.assert_allclose(explanation.relevance, change_rates / np.sum(change_rates), atol=0.04)
    axes = explanation.figure().axes[0]
    assert [axes.get_xlabel(), axes.get_ylabel()] == model.feature_names[1:3]
