"""The README's claims: medians over several seeds, against each env's registered reward threshold.

A step limit is the documented median times 1.2 ** 2, so a learner that needs twice the steps fails.
"""

import math

import gymnasium as gym
import numpy as np
import pytest

from toys import compute_mean_return, make_transformed_env
from vpi_agents import VPI
from vpi_agents.agents import AGENTS
from vpi_agents.agents.trainer import Trainer
from vpi_agents.data import ReplayBuffer
from vpi_agents.evaluation import Evaluator
from vpi_agents.experiments.timed_evaluation import TimedEvalCallback
from vpi_agents.learners import hyperparameters
from vpi_agents.learners.actor_critic.advantage import CounterfactualTransitions
from vpi_envs import NoisyInputs

STEP_LIMIT_FACTOR = 1.2**2
CARTPOLE, MOUNTAIN_CAR, ACROBOT = "CartPole-v1", "MountainCar-v0", "Acrobot-v1"
DOCUMENTED_STEPS = {
    CARTPOLE: {"vpi": 1078, "odds-td": 1078},
    MOUNTAIN_CAR: {"vpi": 1078, "odds-td": 1471},
    ACROBOT: {"vpi": 476, "odds-td": 519},
}


def is_solved_by_most_seeds(Agent, policy, make_env, documented_steps):
    """Return whether most of 15 seeds solve the task within STEP_LIMIT_FACTOR * `documented_steps` steps.

    The sequential test stops early once the numbers of successes and failures differ by 3.
    """
    threshold = make_env().unwrapped.spec.reward_threshold
    outcomes = []
    while len(outcomes) < 15 and abs(outcomes.count(True) - outcomes.count(False)) < 3:
        seed = len(outcomes)
        callback = TimedEvalCallback(Evaluator(make_env), threshold, seed, stop_when_solved=True, episode_count=20)
        Agent(policy, make_env(), seed=seed).learn(math.ceil(STEP_LIMIT_FACTOR * documented_steps) + 5, callback)
        outcomes.append(callback.timing.steps_to_solve is not None)
    return outcomes.count(True) > outcomes.count(False)


@pytest.mark.parametrize(
    ("env_id", "algorithm"),
    [(env_id, algorithm) for env_id in DOCUMENTED_STEPS for algorithm in DOCUMENTED_STEPS[env_id]],
)
def test_classic_control_is_solved_within_the_documented_steps(env_id, algorithm):
    assert is_solved_by_most_seeds(
        AGENTS[algorithm], "RbfPolicy", lambda: gym.make(env_id), DOCUMENTED_STEPS[env_id][algorithm]
    )


def discard_half_of_the_transitions(monkeypatch):
    get_transitions = ReplayBuffer.get_transitions

    def get_first_half(buffer, copy=True):
        transitions = get_transitions(buffer, copy)
        return transitions.take(np.arange((len(transitions) + 1) // 2))

    monkeypatch.setattr(ReplayBuffer, "get_transitions", get_first_half)
    monkeypatch.setattr(Trainer, "is_buffer_incomplete", False)


@pytest.mark.parametrize(
    ("env_id", "apply_ablation"),
    [
        (
            CARTPOLE,
            lambda patch: patch.setattr(
                CounterfactualTransitions, "compute_model_advantages", lambda self, _: 0 * self.reward_deltas
            ),
        ),
        (ACROBOT, lambda patch: patch.setattr(hyperparameters, "TIE_BREAKING_SCALE", 0)),
        (
            MOUNTAIN_CAR,
            lambda patch: patch.setattr(
                "vpi_agents.learners.actor_critic.learner.compute_discounted_cumsum", lambda _, td_errors: td_errors
            ),
        ),
        (CARTPOLE, discard_half_of_the_transitions),
    ],
    ids=["no model advantage", "no tie-breaking", "one-step returns", "half of the transitions"],
)
@pytest.mark.slow
def test_ablated_learner_exceeds_the_documented_steps(env_id, apply_ablation, monkeypatch):
    apply_ablation(monkeypatch)
    assert not is_solved_by_most_seeds(VPI, "RbfPolicy", lambda: gym.make(env_id), DOCUMENTED_STEPS[env_id]["vpi"])


@pytest.mark.parametrize("env_id", [CARTPOLE, MOUNTAIN_CAR, ACROBOT])
@pytest.mark.slow
def test_final_policy_reaches_the_reward_threshold(Agent, env_id):
    returns = [
        compute_mean_return(Agent("RbfPolicy", env_id, seed=seed).learn(4000), lambda: gym.make(env_id), 20)
        for seed in range(3)
    ]
    assert np.median(returns) >= gym.spec(env_id).reward_threshold


@pytest.mark.parametrize("policy", ["TilePolicy", "WaveletPolicy", "fourier", "rbf+tiles+wavelets"])
@pytest.mark.slow
def test_each_dictionary_solves_cartpole(Agent, policy):
    documented_steps = {"vpi": 1864 if policy == "TilePolicy" else 1294, "odds-td": 2237}
    assert is_solved_by_most_seeds(Agent, policy, lambda: gym.make(CARTPOLE), documented_steps[Agent.learner_type.name])


@pytest.mark.parametrize("autocorrelation", [0.0, 0.9])
@pytest.mark.slow
def test_irrelevant_features_are_ignored_in_any_order_and_at_any_scale(Agent, autocorrelation):
    rng = np.random.default_rng(0)
    permutation, scales = rng.permutation(104), 10 ** rng.uniform(-4, 4, 104)

    def make_env():
        env = NoisyInputs(gym.make(CARTPOLE), 100, autocorrelation)
        return gym.wrappers.TransformObservation(
            env, lambda obs: (obs[permutation] * scales).astype("f"), env.observation_space
        )

    assert is_solved_by_most_seeds(
        Agent, "RbfPolicy", make_env, {"vpi": 1078, "odds-td": 1553}[Agent.learner_type.name]
    )
    assert Agent("RbfPolicy", make_env(), seed=0).learn(3000).explain().relevance[permutation < 4].sum() > 0.9


def test_model_size_does_not_grow_with_the_number_of_fits():
    model = VPI("RbfPolicy", make_transformed_env(CARTPOLE, np.copy), seed=0, preset="paper", iterations=4).learn(400)
    sizes = []
    for _ in range(20):
        model.train()
        sizes.append((len(model.policy.q.atoms), len(model.policy.q.learned_atoms)))
    atom_counts, learned_atom_counts = np.transpose(sizes)
    assert 1 <= learned_atom_counts.max() <= 3 * 4 and atom_counts[10:].max() <= 1.2 * atom_counts[:10].max()
