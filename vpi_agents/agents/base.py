"""The SB3 algorithm that both agents derive from: its constructor, settings, prediction, offline fits and files."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_system_info
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from ..data import FileFormatError, ReplayBuffer, Transitions
from ..data.archive import File
from ..data.schema import DatasetSchema, Vocabulary, format_list
from ..data.sources import is_table, read_transitions
from ..dictionaries import Dictionary
from ..explaining import MAX_RULES, Explanation
from ..learners import Learner
from ..offline.preprocessing import align_policy_schema, encode_dataset
from ..policy import checkpoints
from ..policy.fit_report import FitReport
from ..policy.history import HistoryFeatures
from ..policy.policy import Policy, PolicyInput
from ..policy.progress import Progress
from ..policy.serialization import AgentRecord
from . import normalisation
from .configuration import DICTIONARY_KEYWORDS, NETWORK_KEYWORDS, Configuration
from .environments import to_vec_env
from .trainer import Trainer, validate_buffer_record
from .training_loop import TrainingLoop

# The fix that the error message gives when each of these attributes is assigned.
READ_ONLY_ATTRIBUTES = {
    "exploration_rate": "set exploration_initial_eps and exploration_final_eps, or predict with deterministic=True",
    "exploration_schedule": "set exploration_initial_eps, exploration_final_eps and exploration_fade",
    "lr_schedule": "these agents fit in batches, and have no network to train",
    "replay_buffer": "pass the transitions to fit(), or use load_replay_buffer()",
    "preset": "pass it to the constructor or to load()",
    "policy_kwargs": "assign each setting by its own name",
    "dictionary": "pass it to the constructor, or to load() as policy",
    "feature_names": "pass them to the constructor or to load()",
    "action_names": "pass them to the constructor or to load()",
}


class BatchAgent(TrainingLoop):
    """An agent that fits its Q-function in batches. `add_parameter_docs` copies these lines to each agent's docstring.

    policy: The dictionary of atoms: "RbfPolicy", "TilePolicy", "WaveletPolicy", a sum such as "rbf+tiles", or a
        `Dictionary`.
    env: A Gymnasium id or env, or an SB3 VecEnv. With None, pass `observation_space` and `action_space`, or the first
        `fit` or `set_env` sets them.
    preset: The name of a group of settings. Other keywords override it.
    policy_kwargs: Settings of the dictionary. For those, see `help()` of its class in `vpi_agents.dictionaries`:
        `RBF`, `Tiles`, `Wavelets`, `Fourier` or `Indicators`.
    feature_names: One name for each observation feature, for DataFrames, messages and explanations.
    action_names: One label for each discrete action, or a list of them for each component, for explanations and for
        datasets whose actions are labels.
    observation_space: The observation space, if `env` is None.
    action_space: The action space, if `env` is None.
    stats_window_size: The number of episodes over which the logged returns and lengths are averaged.
    tensorboard_log: The directory for TensorBoard logs. With None, none are written.
    verbose: 0 prints nothing, and 1 prints the training logs and the report of `fit`.
    seed: The seed of exploration, fitting, prediction and the env.
    device: Ignored, and accepted for compatibility with SB3. The agents compute on the CPU.
    settings: Any setting of the loop, of the learner or of the dictionary, as a keyword. Each is an attribute too, and
        assigning it takes effect.
    """

    learner_type: ClassVar[type[Learner]]
    _setting_names: frozenset[str] = frozenset()  # empty while SB3's constructor assigns its attributes

    def __init__(
        self,
        policy: str | Dictionary,
        env: GymEnv | str | None,
        *,
        preset: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        feature_names: Sequence[str] | None = None,
        action_names: Sequence[Any] | None = None,
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
        stats_window_size: int = 10,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: Any = "auto",
        **settings: Any,
    ) -> None:
        configuration = Configuration.from_keywords(self.learner_type, policy, preset, settings, policy_kwargs or {})
        if env is not None:
            env = to_vec_env(env, verbose)
            observation_space = env.observation_space
            action_space = env.action_space
        elif (observation_space is None) != (action_space is None):
            raise ValueError(
                f"env is None, with observation_space={observation_space} and action_space={action_space}: "
                "pass both observation_space and action_space, or neither."
            )
        super().__init__(
            Policy,  # type: ignore[arg-type]
            env,
            learning_rate=0.0,
            policy_kwargs=policy_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device="cpu",
            support_multi_env=True,
            seed=seed,
        )
        self.n_envs = self.env.num_envs if self.env else 1
        self._given_feature_names = feature_names
        self._given_vocabulary = Vocabulary.from_action_names(action_names)
        initial_policy = (
            Policy(observation_space, action_space, feature_names, self._given_vocabulary)
            if observation_space is not None and action_space is not None
            else Policy(spaces.Discrete(1), spaces.Discrete(1))  # a placeholder
        )
        self._set_trainer(Trainer(initial_policy, configuration, Progress()))
        self._has_spaces = observation_space is not None
        self._setup_model()
        self._setting_names = frozenset(
            [*self.settings, *DICTIONARY_KEYWORDS, *NETWORK_KEYWORDS, *READ_ONLY_ATTRIBUTES]
        )

    def _setup_model(self) -> None:
        self.set_random_seed(self.seed)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the agent's generators and the env with `seed`, unless it is None."""
        if seed is None:
            return
        if self.env is not None:  # SB3 also seeds the global generators, which a user's env may draw from
            super().set_random_seed(seed)
        self.trainer.progress.seed(seed)

    # Spaces

    def set_env(self, env: GymEnv | str, force_reset: bool = True) -> None:
        """Continue in `env`, which must have the same spaces. The number of envs may differ.

        force_reset: discard the last observation, so that the next `learn` resets the env.
        """
        vec_env = to_vec_env(env, self.verbose)
        if not self._has_spaces:
            self._set_trainer(self._make_trainer(DatasetSchema(vec_env.observation_space, vec_env.action_space)))
        self.policy.check_spaces(vec_env)
        if force_reset:
            self._last_obs = None
        self.env = vec_env
        self.n_envs = vec_env.num_envs
        self._vec_normalize_env = unwrap_vec_normalize(vec_env)
        self.policy.get_moments = None  # those of a loaded model do not apply to this env
        self._configure_policy()

    def _set_trainer(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.policy = trainer.policy
        self.observation_space = self.policy.observation_space
        self.action_space = self.policy.action_space
        self._has_spaces = True
        self._configure_policy()

    def _configure_policy(self) -> None:
        """Make `policy` take the same observations and `state` as this model."""
        self.policy.initial_history_features = (
            HistoryFeatures.create_empty(self.policy.actions) if self.trainer.configuration.learner.memory else None
        )
        if self._vec_normalize_env is not None:
            self.policy.get_moments = partial(normalisation.get_moments, self._vec_normalize_env, self.policy.coder)

    def _require_spaces(self) -> None:
        if not self._has_spaces:
            raise ValueError("This model has no spaces yet: call fit() or set_env() first.")

    def _make_trainer(self, schema: DatasetSchema) -> Trainer:
        """Return a trainer for the spaces of `schema`. Its names take precedence over the constructor's."""
        vocabulary = replace(schema.vocabulary, actions=schema.vocabulary.actions or self._given_vocabulary.actions)
        feature_names = schema.feature_names or self._given_feature_names
        policy = Policy(schema.observation_space, schema.action_space, feature_names, vocabulary)
        return Trainer(policy, self.trainer.configuration, self.trainer.progress)

    # Settings

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._setting_names:
            object.__setattr__(self, name, value)
        elif name in READ_ONLY_ATTRIBUTES:
            raise ValueError(f"{name} cannot be assigned: {READ_ONLY_ATTRIBUTES[name]}.")
        else:
            self.trainer.set_configuration(self.trainer.configuration.replace_settings({name: value}))
            self._configure_policy()

    def __getattr__(self, name: str) -> Any:
        if name in self._setting_names:
            values = {key: value for part in self.dictionary.get_members() for key, value in vars(part).items()}
            values |= {"preset": self.trainer.configuration.preset, **self.settings}
            if name in values:
                return values[name]
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting of the loop and of the learner, by name."""
        return self.trainer.configuration.get_settings()

    @property
    def dictionary(self) -> Dictionary:
        """The dictionary of atoms that the `policy` argument selected."""
        return self.trainer.configuration.dictionary

    @property
    def feature_names(self) -> list[str]:
        """The names of the observation features, from the constructor or a table."""
        return list(self.policy.coder.given_names if self._has_spaces else self._given_feature_names or ())

    @property
    def action_names(self) -> list[Any] | None:
        """The action labels, in the form that the constructor takes."""
        labels = list(self.policy.vocabulary.actions or self._given_vocabulary.actions)
        return labels[0] if len(labels) == 1 else labels or None

    # Prediction

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """Return the action for one `observation`, or an array of actions for a batch, and the next `state`.

        state, episode_start: with `memory=True`, the state that the last call returned, and whether each env is at the
            start of an episode.
        deterministic: act greedily, rather than epsilon-greedily.
        action_masks: True for the valid actions. Without it, actions that were invalid in similar states are avoided.

        After `fit`, this equals `Policy.predict`: it does not explore, and raises `ValueError` if the dataset proved
        no policy.
        """
        policy_input = self._encode_input(observation, state, episode_start, action_masks)
        states, masks = policy_input.states, policy_input.allowed
        actions = self.policy.select_actions(states, masks, None if deterministic else self.policy.rng)
        if not deterministic and not (self.policy.q and self.policy.q.is_offline):
            self._apply_epsilon_greedy(actions, states, masks)
        return self.policy.format_prediction(policy_input, actions)

    def q_values(self, observation: Any, actions: Any = None, state: Any = None, episode_start: Any = None) -> Any:
        """Return the Q-value of one of `actions` for each `observation`, as `Policy.q_values` does.

        Without `actions`, for a single discrete action: (n_actions,) for one observation, (n, n_actions) for a batch.
        state, episode_start: as for `predict`.
        """
        return self.policy.compute_q_values(self._encode_input(observation, state, episode_start), actions)

    def _encode_input(self, observation: Any, state: Any, episode_start: Any, action_masks: Any = None) -> PolicyInput:
        self._require_spaces()
        return self.policy.build_input(*self.policy.encode_as_raw(observation), state, episode_start, action_masks)

    def without_normalisation(self) -> Self | Policy:
        """Return this model if it takes raw observations, or else a copy of its policy that does."""
        return self.policy.without_normalisation() if self.policy.get_moments else self

    def _apply_epsilon_greedy(self, actions: np.ndarray, states: np.ndarray, masks: np.ndarray | None) -> None:
        """With probability epsilon, overwrite each encoded action with a random one that is valid and has support."""
        q, action_set = self.policy.q, self.policy.actions
        rng = self.trainer.progress.predict_rng
        for index in np.flatnonzero(rng.random(len(actions)) < (self.exploration_rate if q else 1.0)):
            mask = None if masks is None else masks[:, [index]]
            if q:
                supported = q.is_supported(q.compute_scores(states[[index]]))
                if not supported.any():
                    continue
                mask = action_set.combine_masks(mask, supported)
            actions[index] = action_set.sample(rng, None if mask is None else mask[:, 0])

    # Data

    @property
    def replay_buffer(self) -> ReplayBuffer:
        """The buffer of stored transitions. Read it with `experience`, and add to it with `fit`."""
        return self.trainer.buffer

    def experience(self) -> Transitions | None:
        """Return the encoded transitions that the next fit will use, or None if there are none."""
        return self.trainer.buffer.get_transitions() or None

    def fit(self, data: Any, *, allow_unproved: bool = False, **table_options: Any) -> Self:
        """Learn offline from `data`, and return this model.

        Unless the data shows a better policy, `fit_report` says to keep the behaviour policy. A model that already has
        a policy keeps it, unless the new transitions show that another is better.

        data: `Transitions`, a table, an .npz file, a Minari dataset or an SB3 `ReplayBuffer`, in the env's raw units.
            It is appended to the replay buffer, so that `learn` can continue from it. Transitions that are already
            stored count once.
        allow_unproved: if no gain is significant, deploy the best policy anyway, with the verdict "unproved".
        table_options: as for `Transitions.from_table`.
        """
        action_labels = self.policy.vocabulary.actions or self._given_vocabulary.actions
        if is_table(data) and len(action_labels) == 1:  # so that the table's labels and masks have the same order
            table_options.setdefault("action_names", action_labels[0])
        dataset = read_transitions(data, known_inputs=self.feature_names, **table_options)
        trainer = self.trainer if self._has_spaces else self._make_trainer(dataset.infer_schema())
        policy = trainer.policy
        aligned = align_policy_schema(policy, dataset)
        report = trainer.fit_offline(encode_dataset(aligned, dataset), aligned.coder, allow_unproved)
        for name, categories in aligned.vocabulary.categories.items():
            if new_labels := categories[len(policy.vocabulary.categories[name]) :]:
                report = replace(report, moved=(*report.moved, f"{name} has new categories: {format_list(new_labels)}"))
        policy.fit_report = replace(report, account=dataset.account.tally()) if dataset.account else report
        policy.observation_space, policy.coder, policy.vocabulary = (
            aligned.observation_space,
            aligned.coder,
            aligned.vocabulary,
        )
        self._set_trainer(trainer)
        if self.verbose:
            print(self.fit_report)
        return self

    @property
    def fit_report(self) -> FitReport | None:
        """The report of the last `fit`, or None if the current policy did not come from one."""
        return self.policy.fit_report

    def explain(
        self,
        observation: Any = None,
        *,
        env: Any = None,
        max_rules: int = MAX_RULES,
        action_masks: Any = None,
        state: Any = None,
        episode_start: Any = None,
    ) -> Any:
        """Return a printable `Explanation` of the policy as rules, or the `Decision` for one `observation`.

        env: a Gymnasium env, its id or a function that makes one, in which the rules are refined and evaluated.
        max_rules: the maximum number of rules.
        action_masks, state, episode_start: as for `predict`, with an `observation`.
        """
        if isinstance(observation, gym.Env):
            raise ValueError(f"observation is the env {observation}: pass the env as explain(env=env).")
        explanation = Explanation(self.policy, self.experience(), env, max_rules)
        if observation is None:
            return explanation
        return explanation.explain_policy_input(self._encode_input(observation, state, episode_start, action_masks))

    # Files

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Write the model, which contains no transitions, to `path`, and the replay buffer to a sidecar file.

        exclude: with "experience", the buffer is not written.
        include: with "experience", the buffer is written into the model file.

        A buffer file that this model did not write or load is never overwritten: it is renamed, with a warning.
        """
        self._require_spaces()
        self._store_pending_steps()
        embeds_buffer = "experience" in (include or ())
        saves_buffer = len(self.replay_buffer) > 0 and (embeds_buffer or "experience" not in (exclude or ()))
        buffer_record = self.trainer.make_buffer_record() if saves_buffer else None
        checkpoints.write_model(
            path,
            self.policy.to_record(),
            self._make_record(),
            buffer_record,
            embeds_buffer,
            self.trainer.buffer.owned_checkpoint_ids,
        )

    @classmethod
    def load(
        cls,
        path: File,
        env: GymEnv | str | None = None,
        device: Any = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **overrides: Any,
    ) -> Self:
        """Return the model saved at `path`, with its replay buffer if that was saved.

        env: the env in which to continue training.
        custom_objects: your own functions and classes by name. As in SB3, other values replace saved arguments.
        print_system_info: print the versions of the system and of the libraries.
        device, force_reset: ignored. The agents compute on the CPU, and always reset the env.
        overrides: constructor arguments and settings that replace the saved ones.
        """
        if print_system_info:
            get_system_info()
        custom_objects = custom_objects or {}
        with checkpoints.open_model(path, custom_objects) as file:  # errors in this block become `FileFormatError`
            if file.read_algorithm() != cls.learner_type.name:
                raise ValueError(
                    f"it holds a {file.read_algorithm()} agent, not {cls.learner_type.name}; load it with that "
                    "agent's class"
                )
            policy = Policy.from_record(file.read_policy(), bool(custom_objects))
            record = file.read_agent()
            cls._from_record(policy, record, {})  # an invalid saved setting is a format error, unlike an override
            buffer_record = checkpoints.read_experience(path, file)
            buffer_record = buffer_record and validate_buffer_record(buffer_record, policy)

        # As in SB3, a custom object also replaces the saved argument of its name. A function or a class never does.
        changes = {
            name: value for name, value in custom_objects.items() if name in record.arguments and not callable(value)
        } | overrides
        if "preset" in changes:
            changes = cls._get_preset_changes(record.arguments.get("preset"), changes["preset"]) | changes
        model = cls._from_record(policy, record, changes)
        if buffer_record and buffer_record.transitions:
            model.trainer.load_buffer(buffer_record, capacity=0 if "buffer_size" in changes else buffer_record.capacity)
        if env is not None:
            model.set_env(env)
            if model.seed is not None and model.env is not None:
                model.env.seed(model.seed + record.progress.step_count)  # so that the first episodes do not repeat
        return model

    @classmethod
    def _get_preset_changes(cls, saved_preset: str | None, new_preset: str | None) -> dict[str, Any]:
        """Return the settings of `new_preset`, and the defaults of those that only `saved_preset` sets."""
        settings_type = cls.learner_type.settings_type
        defaults = {name: getattr(settings_type, name) for name in settings_type.presets.get(saved_preset or "", {})}
        return defaults | settings_type.presets.get(new_preset or "", {})

    def save_replay_buffer(self, path: File) -> None:
        """Write every stored transition to `path`. As in SB3, the default suffix is .pkl, but the file is no pickle."""
        self._require_spaces()
        self._store_pending_steps()
        checkpoints.write_buffer(path, self.trainer.make_buffer_record(), self.trainer.buffer.owned_checkpoint_ids)

    def load_replay_buffer(self, path: File, truncate_last_traj: bool = True, *, append: bool = False) -> None:
        """Replace the stored transitions with those at `path`, or `append` them. The buffer grows to hold them all.

        truncate_last_traj: ignored, and accepted for compatibility with SB3.
        """
        self._require_spaces()
        buffer_record = checkpoints.read_buffer(path)
        try:
            buffer_record = validate_buffer_record(buffer_record, self.policy)
        except ValueError as error:
            raise FileFormatError(f"{path} is the buffer of another task: {error}") from error
        self.trainer.load_buffer(buffer_record, append=append)

    def get_parameters(self) -> dict[str, dict]:
        """Return {"policy": {"q_function": ..., "weights": (n_actions, n_atoms)}}. The atoms are learned too."""
        q = self.policy.q
        weights = q.weights.copy() if q else np.zeros((self.policy.actions.n_heads, 0))
        return {"policy": {"q_function": q, "weights": weights}}

    def set_parameters(
        self, load_path_or_dict: File | Mapping[str, Any], exact_match: bool = True, device: Any = "auto"
    ) -> None:
        """Set the Q-function from `load_path_or_dict`, which is a model file or the result of `get_parameters`.

        exact_match: raise `ValueError` for a mapping with no "policy" key, which is otherwise ignored.
        device: ignored, and accepted for compatibility with SB3.
        """
        self._require_spaces()
        user_functions = self.trainer.configuration.get_user_functions()
        if not isinstance(load_path_or_dict, Mapping):
            q = Policy.load(load_path_or_dict, user_functions).q
        elif "policy" in load_path_or_dict:
            q = load_path_or_dict["policy"]["q_function"]
            if q:
                q = replace(q, weights=np.array(load_path_or_dict["policy"]["weights"], float))
        elif exact_match:
            raise ValueError(
                f'load_path_or_dict has the keys {list(load_path_or_dict)} but no "policy": '
                "pass the result of get_parameters()."
            )
        else:
            return
        self.policy.set_q(q, bool(user_functions))
        self.trainer.deploy(q)

    def _make_record(self) -> AgentRecord:
        arguments = {
            "preset": self.trainer.configuration.preset,
            "seed": self.seed,
            "verbose": self.verbose,
            "stats_window_size": self._stats_window_size,
            "tensorboard_log": None if self.tensorboard_log is None else str(self.tensorboard_log),
            **self.settings,
        }
        moments = self.policy.get_moments() if self.policy.get_moments else None
        return AgentRecord(
            self.learner_type.name, self.dictionary, arguments, self._get_counters(), self.trainer.progress, moments
        )

    @classmethod
    def _from_record(cls, policy: Policy, record: AgentRecord, overrides: Mapping[str, Any]) -> Self:
        """Return the saved agent, with no env and an empty buffer."""
        arguments = {
            "policy": record.dictionary,
            "observation_space": policy.observation_space,
            "action_space": policy.action_space,
            "feature_names": policy.coder.feature_names,
            **record.arguments,
            **overrides,
        }
        model = cls(env=None, **arguments)
        model.restore_state(policy, record)
        return model

    def restore_state(self, saved_policy: Policy, record: AgentRecord) -> None:
        """Restore the Q-function of `saved_policy`, and the counters and normalisation moments of `record`.

        Feature and action names that were passed to this model's constructor replace the saved ones.
        """
        new_names = dict(zip(saved_policy.coder.feature_names, self.policy.coder.feature_names, strict=True))
        vocabulary = replace(
            saved_policy.vocabulary,
            categories={new_names[name]: labels for name, labels in saved_policy.vocabulary.categories.items()},
            actions=self.policy.vocabulary.actions or saved_policy.vocabulary.actions,
        )
        policy = Policy(self.observation_space, self.action_space, self.policy.coder.feature_names, vocabulary)
        policy.set_q(saved_policy.q, has_user_code=True)
        policy.fit_report = saved_policy.fit_report
        self._set_trainer(Trainer(policy, self.trainer.configuration, record.progress))
        if self.seed != record.arguments["seed"]:
            self.set_random_seed(self.seed)
        self._restore_counters(record.counters)
        if record.normalisation is not None:
            policy.get_moments = partial(copy.copy, record.normalisation.reshape(2, policy.coder.feature_count))
