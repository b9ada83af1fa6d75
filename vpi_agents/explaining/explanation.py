"""The global explanation of a policy: distilled rules, feature importances and atom contributions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ..actions import ActionSet
from ..data import Transitions
from ..dictionaries.base import to_dense
from ..dictionaries.tiles import StateAtoms
from ..evaluation import Evaluator
from ..policy import checkpoints
from ..policy.history import append_history_features
from ..policy.policy import Policy, PolicyInput
from ..validation import validate_number
from .decision import Decision, explain_decision
from .departures import Departures, find_departures
from .figure import plot_policy
from .labels import MAX_LISTED_ITEMS, LabelFormatter
from .rules import DecisionList, distill_policy

IMPORTANCE_STATE_COUNT = 1000
DISTILLATION_STATE_COUNT = 5000
MAX_RULES = 12
MAX_RULE_FEATURES = 20
MIN_RULE_FEATURE_IMPORTANCE = 0.002


@dataclass(frozen=True)
class Term:
    """One atom's contribution to the Q-function.

    description: the atom, in the user's names and units.
    weights: (heads,) its contribution to each head's Q-value at its peak.
    share: the standard deviation of its contribution over the visited states, as a fraction of the sum over all atoms.
    """

    description: str
    weights: np.ndarray
    share: float


class Explanation:
    """Explains `policy` on the states of its encoded `experience`, or on synthetic states if that is None or empty.

    env: the env, env id or env factory in which the rules are refined and evaluated, or None.
    max_rules: the maximum number of distilled rules.

    Attributes:
    relevance: (d,) permutation importances that sum to 1, in the order of `names`.
    states: (n, d) the states on which they were measured.
    has_experience: whether `states` come from `experience`.
    """

    def __init__(
        self, policy: Policy, experience: Transitions | None, env: Any = None, max_rules: int = MAX_RULES
    ) -> None:
        self.policy = policy
        self.names = policy.state_names
        self.has_experience = bool(experience)
        self._q = policy.get_fitted_q()
        self._max_rules = validate_number("max_rules", max_rules, int, 1, 1000)
        rng = np.random.default_rng(0)
        if experience:
            indices = rng.choice(len(experience), min(len(experience), DISTILLATION_STATE_COUNT), replace=False)
            self._distillation_states = append_history_features(
                experience, policy.actions, policy.history_features
            ).observations[indices]
        else:
            self._distillation_states = _sample_synthetic_states(policy, rng)
        self.states = self._distillation_states[:IMPORTANCE_STATE_COUNT]
        self.formatter = LabelFormatter(policy, self._distillation_states)
        importances = compute_permutation_importance(
            lambda states: policy.select_actions(states, policy.get_action_mask(states)), policy.actions, self.states
        )
        self.relevance = importances if importances.any() else np.full(len(importances), 1 / len(importances))
        self._feature_ranking = np.argsort(-self.relevance, kind="stable")
        self._rule_features = _select_rule_features(self.relevance)
        self._refined_rules = None if env is None else self._distill_in_env(env)

    @cached_property
    def rules(self) -> DecisionList:
        """The if-then rules that approximate the policy."""
        return self._refined_rules or self._distill_rules(evaluator=None)

    @cached_property
    def departures(self) -> Departures | None:
        """The differences from the behaviour policy, or None if the policy has no model of one."""
        if (behaviour := self._q.behaviour) is None:
            return None

        def predict_behaviour(states: np.ndarray) -> np.ndarray:
            return behaviour.predict_mode(states, self.policy.actions, self.policy.get_action_mask(states))

        # The two policies may differ along a feature that only the behaviour policy depends on.
        behaviour_importances = compute_permutation_importance(predict_behaviour, self.policy.actions, self.states)
        return find_departures(
            self._distillation_states,
            predict_behaviour(self._distillation_states),
            _select_rule_features(self.relevance + behaviour_importances),
            self.formatter,
        )

    @cached_property
    def terms(self) -> list[Term]:
        """A `Term` for every atom, in descending order of `share`."""
        weights = self._q.compute_atom_weights()
        activations = to_dense(self._q.atoms(self.states))
        peaks = np.abs(activations).max(axis=0)
        contributions = np.abs(weights).max(axis=0) * activations.std(axis=0)
        fractions = contributions / (contributions.sum() or 1)
        return [
            Term(self._describe_atom(index, activations[:, index]), weights[:, index] * peaks[index], fractions[index])
            for index in np.argsort(-contributions).tolist()
        ]

    @property
    def n_atoms(self) -> int:
        """The number of atoms in the Q-function, including learned atoms."""
        return len(self._q.atoms) + len(self._q.learned_atoms)

    def __str__(self) -> str:
        sections = [self.rules, self.departures, self._format_relevance(), self._format_terms()]
        if not self.has_experience:
            sections.append("This model came without its rows, so the shares are for states drawn around their mean.")
        return "\n\n".join(str(section) for section in sections if section)

    def explain_observation(
        self, observation: Any, action_masks: Any = None, state: Any = None, episode_start: Any = None
    ) -> Decision:
        """Explain the action for one raw `observation`.

        `action_masks`, `state` and `episode_start` are as in `Policy.predict`.
        """
        return self.explain_policy_input(
            self.policy.build_input(*self.policy.encode(observation), state, episode_start, action_masks)
        )

    def explain_policy_input(self, policy_input: PolicyInput) -> Decision:
        """Explain the action for `policy_input`, which must contain exactly one state."""
        if len(policy_input.states) != 1:
            raise ValueError(
                f"observation is a batch of {len(policy_input.states)} observations: explain one at a time."
            )
        return explain_decision(self.rules, policy_input.states, policy_input.allowed, self._rule_features)

    def figure(self, *axes: str | int) -> Any:
        """Return a Matplotlib figure of the value and the action, with the features that are no axis at their medians.

        axes: one or two features, by name or index. The default is the two most important.
        """
        if len(axes) > 2:
            raise ValueError(f"axes={axes!r} has {len(axes)} features, but a figure has two axes: name one or two.")
        indices = np.array([self._find_feature_index(axis) for axis in axes]) if axes else self._feature_ranking[:2]
        return plot_policy(self.states, indices, self.has_experience, self.formatter)

    def _describe_atom(self, index: int, activations: np.ndarray) -> str:
        """Describe atom `index`, whose values in `states` are `activations` (n,).

        A tabular atom stores only a hash of its state, so the state is looked up by its activation.
        """
        atoms = self._q.atoms
        if isinstance(atoms, StateAtoms) and activations.any():
            return f"at {self.formatter.format_state(self.states[activations.argmax()], atoms.grid.columns[0])}"
        return atoms.describe(index, self.formatter.names)

    def _find_feature_index(self, axis: str | int) -> int:
        if axis in self.names:
            return self.names.index(str(axis))
        if str(axis).isdecimal() and int(axis) < len(self.names):
            return int(axis)
        raise ValueError(
            f"axes: the policy has no input {axis!r}. Use an index from 0 to {len(self.names) - 1}, "
            f"or one of {', '.join(self.names[:20])}."
        )

    def _distill_rules(self, evaluator: Evaluator | None) -> DecisionList:
        return distill_policy(
            self._distillation_states, self._rule_features, self.formatter, self._max_rules, evaluator
        )

    def _distill_in_env(self, env: Any) -> DecisionList:
        """Distill rules with rollouts in `env`. An env instance runs one episode at a time, and is left open."""
        if isinstance(env, gym.Env):
            evaluator = Evaluator(lambda: env, pool_size=1)
        elif isinstance(env, str) or callable(env):
            evaluator = Evaluator(partial(gym.make, env) if isinstance(env, str) else env)
        else:
            raise ValueError(
                f"env is a {type(env).__name__}: pass a Gymnasium env, its id, or a function that makes one."
            )
        self.policy.check_spaces(evaluator.envs[0])
        rules = self._distill_rules(evaluator)
        if not isinstance(env, gym.Env):
            evaluator.close()
        return rules

    def _format_relevance(self) -> str:
        listed_indices, other_indices = np.split(self._feature_ranking, [MAX_LISTED_ITEMS])
        lines = [f"  {self.relevance[index]:6.1%}  {self.names[index]}" for index in listed_indices]
        if len(other_indices):
            lines.append(f"  {self.relevance[other_indices].sum():6.1%}  the other {len(other_indices)}")
        return "\n".join(["How much each input matters", *lines])

    def _format_terms(self) -> str:
        action_set = self.policy.actions
        heads_text = "each action" if action_set.is_single_discrete else "each code of each component"
        if action_set.is_continuous:
            heads_text = f"{action_set.head_counts[0]} evenly spaced values of each component"
        title = f"The largest of {self.n_atoms} atoms: share, where it acts, and its weight for {heads_text}"
        lines = [
            f"  {term.share:6.1%}  {term.description}: {', '.join(f'{weight:+.3g}' for weight in term.weights)}"
            for term in self.terms[:MAX_LISTED_ITEMS]
        ]
        return "\n".join([title, *lines])


def explain_file(path: Path, env: Any = None, max_rules: int = MAX_RULES, buffer: Path | None = None) -> Explanation:
    """Explain the model saved at `path`, without importing SB3. `env` and `max_rules` are as in `Explanation`.

    buffer: a replay buffer file, which is read if the model was saved without transitions.
    """
    with checkpoints.open_model(path) as file:
        policy = Policy.from_record(file.read_policy(), has_user_code=False)
        record = checkpoints.read_experience(path, file)
        if record is None and buffer and buffer.is_file():
            record = checkpoints.read_buffer(buffer)
        if record and (shape := record.transitions.observations.shape[1:]) != (policy.coder.feature_count,):
            raise ValueError(
                f"its transitions are from another task, with observations of shape {shape}, "
                f"not {(policy.coder.feature_count,)}"
            )
    return Explanation(policy, record.transitions if record else None, env, max_rules)


def compute_permutation_importance(
    predict_actions: Callable[[np.ndarray], np.ndarray], action_set: ActionSet, states: np.ndarray
) -> np.ndarray:
    """Return (d,) the mean change of action when each feature is permuted among `states` (n, d).

    The result sums to 1, or is all 0 if no feature changes an action. A changed discrete component counts as 1, and a
    continuous one as the distance that it moves.

    predict_actions: maps states to encoded actions of `action_set`.
    """
    original_actions = action_set.normalize(predict_actions(states))
    permutation = np.random.default_rng(0).permutation(len(states))
    permuted_states = states.copy()
    importances = np.zeros(states.shape[1])
    feature_groups = [np.flatnonzero(np.ptp(states, axis=0))]
    while feature_groups:  # group testing: one prediction eliminates a whole group of features that have no effect
        group = feature_groups.pop()
        permuted_states[:, group] = states[np.ix_(permutation, group)]
        distances = np.abs(action_set.normalize(predict_actions(permuted_states)) - original_actions)
        permuted_states[:, group] = states[:, group]
        if len(group) == 1:
            importances[group] = np.mean(distances if action_set.is_continuous else distances > 0)
        elif distances.any():
            feature_groups += np.array_split(group, 2)
    return importances / (importances.sum() or 1.0)


def _select_rule_features(importances: np.ndarray) -> np.ndarray:
    """Return the indices of the features that rules may test, in descending order of `importances` (d,)."""
    feature_count = np.clip(np.sum(importances >= MIN_RULE_FEATURE_IMPORTANCE), 1, MAX_RULE_FEATURES)
    return np.argsort(-importances, kind="stable")[:feature_count]


def _sample_synthetic_states(policy: Policy, rng: np.random.Generator) -> np.ndarray:
    """Return (n, d) uniform samples, with the stored mean and standard deviation of each continuous feature."""
    moments = policy.get_fitted_q().feature_moments
    if np.isnan(moments.scale).any():
        raise ValueError(
            "This older model was saved without its experience or feature statistics: call load_replay_buffer() first."
        )
    category_counts = policy.state_category_counts
    first_codes = np.pad(policy.coder.first_codes, (0, len(policy.history_features or ())))
    uniform_samples = rng.random((DISTILLATION_STATE_COUNT, len(category_counts)))
    continuous_values = moments.centre + moments.scale * np.sqrt(12) * (uniform_samples - 0.5)
    return np.where(category_counts > 0, first_codes + np.floor(uniform_samples * category_counts), continuous_values)
