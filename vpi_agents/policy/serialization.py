"""Serialization of models and buffers: every key that a file contains. docs/files.md describes the format.

A file's keys are the strings in this module. To rename a class or a field, change only the Python side of its entry in
TYPE_REGISTRY. To change what is saved, increment FORMAT_VERSION and add a migration, both in migrations.py.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from ..data import Transitions, archive
from ..data.schema import Imputer, Vocabulary
from ..dictionaries import RBF, Dictionary, Features, Fourier, Indicators, Tiles, Union, Wavelets
from ..dictionaries.base import AtomSubset, ConcatenatedAtoms
from ..dictionaries.features import FeatureAtoms
from ..dictionaries.fourier import FourierAtoms
from ..dictionaries.leaves import LeafAtoms
from ..dictionaries.polynomial import PolynomialAtoms, SigmoidAtoms
from ..dictionaries.rbf import RadialAtoms
from ..dictionaries.scaling import FeatureRelevance, FeatureScaler, ProjectedFeatureScaler, RobustMoments
from ..dictionaries.tiles import CellAtoms, StateAtoms, TilingGrid
from ..dictionaries.wavelets import WaveletAtoms
from .action_constraints import ActionMaskModel, ActionSupport
from .behavior_policy import BehaviourPolicy
from .fit_report import CandidateSummary, Estimate, FitReport
from .history import HistoryFeatures
from .links import Sigmoid, Truncation, UserLink
from .migrations import BUFFER_MIGRATIONS, FORMAT_VERSION, MODEL_MIGRATIONS, migrate_content
from .out_of_distribution import OutOfDistributionDetector
from .progress import Progress
from .q_function import LearnedAtom, QFunction, ValueBounds

AGENT_ENTRIES = ("algorithm", "dictionary", "arguments", "progress", "normalisation")


class TypeSchema(NamedTuple):
    """A serializable class, and the name of the attribute that each saved key stores."""

    python_type: type
    attributes: dict[str, str]


def _build_schema(python_type: type, identical_keys: str = "", /, **renamed_keys: str) -> TypeSchema:
    """Return the schema of `python_type`.

    identical_keys: the space-separated saved keys that equal their attributes' names.
    renamed_keys: the other keys, as saved_key="attribute".
    """
    return TypeSchema(python_type, {key: key for key in identical_keys.split()} | renamed_keys)


TYPE_REGISTRY = {
    "RBF": _build_schema(RBF, "n_centres widths kernel"),
    "Tiles": _build_schema(Tiles, "n_tiles n_groups n_tilings widths max_inputs"),
    "Wavelets": _build_schema(Wavelets, "family n_atoms width max_level max_inputs"),
    "Fourier": _build_schema(Fourier, "n_atoms widths"),
    "Indicators": _build_schema(Indicators),
    "Features": _build_schema(Features, "function name"),
    "Union": _build_schema(Union, "members"),
    "Inputs": _build_schema(FeatureScaler, "columns centre scale relevance", codes="category_codes"),
    "BlendedInputs": _build_schema(
        ProjectedFeatureScaler, "columns centre scale relevance", codes="category_codes", mixing="projection_matrix"
    ),
    "Spread": _build_schema(RobustMoments, "centre scale"),
    "Relevance": _build_schema(
        FeatureRelevance, shares="importances", supported="passed_screening", eligible="is_eligible"
    ),
    "Grid": _build_schema(TilingGrid, "columns", rates="inverse_widths", shifts="offsets"),
    "CellAtoms": _build_schema(CellAtoms, "grid cells", tilings="tiling_indices", height="scale"),
    "StateAtoms": _build_schema(StateAtoms, "grid keys"),
    "LeafAtoms": _build_schema(LeafAtoms, "columns thresholds", answers="required_outcomes"),
    "FeatureAtoms": _build_schema(FeatureAtoms, "function name", width="feature_count", gains="scale_factors"),
    "FourierAtoms": _build_schema(FourierAtoms, "frequencies", inputs="scaler"),
    "RadialAtoms": _build_schema(RadialAtoms, "centres widths kernel", inputs="scaler"),
    "StepAtoms": _build_schema(SigmoidAtoms, "normals", inputs="scaler"),
    "TrendAtoms": _build_schema(
        PolynomialAtoms, inputs="scaler", first="first_indices", second="second_indices", heights="scales"
    ),
    "WaveletAtoms": _build_schema(WaveletAtoms, "family spacing origin factors", inputs="scaler"),
    "Joined": _build_schema(ConcatenatedAtoms, "members"),
    "Subset": _build_schema(AtomSubset, "indices", whole="parent"),
    "Truncation": _build_schema(Truncation),
    "Sigmoid": _build_schema(Sigmoid, "centre width"),
    "UserLink": _build_schema(UserLink, "function name width"),
    "LearnedAtom": _build_schema(LearnedAtom, "link weights shift", mix="learned_atom_weights"),
    "Bounds": _build_schema(ValueBounds, "low high offset", gap_scale="action_gap_scale"),
    "Coverage": _build_schema(ActionSupport, "centres allowed", inputs="scaler"),
    "Legality": _build_schema(ActionMaskModel, "regions", bars="invalid_action_mask"),
    "Habit": _build_schema(
        BehaviourPolicy,
        "atoms weights low high margin",
        watched="range_checked_features",
        is_amount="is_ordinal",
        scatter="noise_model",
        draws="is_stochastic",
    ),
    "Memory": _build_schema(HistoryFeatures, "weights", signals="source_indices", idle="padding_action"),
    "Familiar": _build_schema(
        OutOfDistributionDetector,
        "low high centres",
        inputs="scaler",
        reach="squared_distance_threshold",
        rewards="reward_moments",
    ),
    "Estimate": _build_schema(Estimate, "value low high"),
    "Contender": _build_schema(CandidateSummary, "name gain overlap is_covered"),
    "FitReport": _build_schema(
        FitReport,
        "verdict reason advice gamma logged_value estimated_value gain agreement overlap chosen contenders rows "
        "rounds converged held_out_bellman_error action_shares action_coverage account is_one_step highest_value "
        "running_value moved",
    ),
    "Vocabulary": _build_schema(Vocabulary, "categories actions", answers_in_words="returns_labels", filling="imputer"),
    "Filling": _build_schema(Imputer, values="fill_values", marked="indicator_indices"),
    "QFunction": _build_schema(
        QFunction,
        "atoms weights bounds relevance is_withheld",
        learned="learned_atoms",
        mix="learned_atom_weights",
        error="bellman_error",
        spread="feature_moments",
        rows="transition_count",
        coverage="action_support",
        legality="action_mask_model",
        blended="projected_scaler",
        is_from_log="is_offline",
        noise="exploration_scale",
        memory="history_features",
        familiar="ood_detector",
        habit="behaviour",
        table_pairs="tabular_pair_count",
    ),
    "Transitions": _build_schema(
        Transitions, "observations actions rewards next_observations terminated truncated extras layout"
    ),
}
_TYPE_NAMES = {schema.python_type: name for name, schema in TYPE_REGISTRY.items()}


@dataclass(frozen=True)
class PolicyRecord:
    """The saved attributes of a `Policy`."""

    observation_space: spaces.Space
    action_space: spaces.Space
    feature_names: list[str]
    vocabulary: Vocabulary
    fit_report: FitReport | None
    q: QFunction | None


@dataclass(frozen=True)
class Counters:
    """SB3's counters. `recent_episodes` contains the return and the length of each."""

    timesteps: int
    episodes: int
    updates: int
    recent_episodes: list[tuple[float, int]]


@dataclass(frozen=True)
class AgentRecord:
    """The saved state of an agent, apart from its policy and its buffer.

    arguments: the constructor's keyword arguments.
    normalisation: (2, d) VecNormalize's mean and scale, or None.
    """

    algorithm: str
    dictionary: Dictionary
    arguments: dict[str, Any]
    counters: Counters
    progress: Progress
    normalisation: np.ndarray | None


@dataclass(frozen=True)
class BufferRecord:
    """The saved contents of a replay buffer.

    capacity: the buffer's maximum size, or 0 if it is unknown.
    checkpoint_id: identifies the model file that this buffer was saved with.
    labels: the category labels of each categorical feature, by the feature's name.
    """

    transitions: Transitions
    capacity: int = 0
    checkpoint_id: str | None = None
    labels: Mapping[str, list[Any]] = field(default_factory=dict)


# Writing


def write_model(
    file: archive.File,
    policy: PolicyRecord,
    agent: AgentRecord | Mapping[str, Any] | None = None,
    checkpoint_id: str | None = None,
    embedded_buffer: BufferRecord | None = None,
) -> None:
    """Write `policy` to the model file `file`.

    agent: a record, the result of `ModelReader.read_agent_entries`, or None for a policy alone.
    checkpoint_id: links the model to its buffer.
    embedded_buffer: transitions to store in the model file itself.
    """
    content: dict[str, Any] = {
        "observation_space": serialize_space(policy.observation_space),
        "action_space": serialize_space(policy.action_space),
        "feature_names": policy.feature_names,
        "vocabulary": policy.vocabulary,
        "fit_report": policy.fit_report,
        "q": policy.q,
        "pairing": checkpoint_id,
        "experience": embedded_buffer and embedded_buffer.transitions,
        "labels": embedded_buffer.labels if embedded_buffer else {},
    }
    if isinstance(agent, AgentRecord):
        agent = {
            "algorithm": agent.algorithm,
            "dictionary": agent.dictionary,
            "arguments": agent.arguments,
            "progress": _serialize_progress(agent.counters, agent.progress),
            "normalisation": agent.normalisation,
        }
    archive.write(file, "model", FORMAT_VERSION, serialize_value({**content, **(agent or {})}))


def write_buffer(file: archive.File, buffer: BufferRecord) -> None:
    """Write `buffer` to the buffer file `file`."""
    content = {
        "transitions": buffer.transitions,
        "capacity": buffer.capacity,
        "pairing": buffer.checkpoint_id,
        "labels": buffer.labels,
    }
    archive.write(file, "buffer", FORMAT_VERSION, serialize_value(content))


def serialize_value(value: Any) -> Any:
    """Return `value` with each dataclass as a dict of its saved keys. A user's dataclass uses its field names."""
    if isinstance(value, Mapping):
        return {key: serialize_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [serialize_value(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, type) or not is_dataclass(value):
        return value
    if type(value) in _TYPE_NAMES:
        tag, name = "$type", _TYPE_NAMES[type(value)]
        attributes = TYPE_REGISTRY[name].attributes
    else:
        tag, name = "$class", type(value).__name__
        attributes = {item.name: item.name for item in fields(value) if item.init}
    saved = {key: serialize_value(getattr(value, attribute)) for key, attribute in attributes.items()}
    if {"function", "name"} <= saved.keys() and callable(getattr(value, attributes["function"])):
        saved["function"] = {"$function": saved["name"], "width": saved.get("width")}
    return {tag: name, **saved}


def serialize_space(space: spaces.Space) -> dict[str, Any]:
    """Return `space` as a tree of dicts, lists and arrays."""
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "items": [[key, serialize_space(child)] for key, child in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "items": [serialize_space(child) for child in space.spaces]}
    if isinstance(space, spaces.Box):
        return {"kind": "Box", "low": space.low, "high": space.high}
    if isinstance(space, spaces.Discrete):
        return {"kind": "Discrete", "n": np.asarray(space.n), "start": np.asarray(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"kind": "MultiDiscrete", "n": space.nvec, "start": space.start}
    assert isinstance(space, spaces.MultiBinary)
    return {"kind": "MultiBinary", "n": space.n}


def _serialize_progress(counters: Counters, progress: Progress) -> dict[str, Any]:
    generators = [progress.explore_rng, progress.fit_rng, progress.predict_rng]
    return {
        "num_timesteps": counters.timesteps,
        "episode_num": counters.episodes,
        "n_updates": counters.updates,
        "episodes": [{"r": episode_return, "l": length} for episode_return, length in counters.recent_episodes],
        "steps_taken": progress.step_count,
        "next_fit": progress.next_fit_step,
        "deployed_at": progress.deployed_at,
        "task_started_at": progress.task_started_at,
        "has_signal": progress.is_reward_informative,
        "scout_credit": progress.exploration_step_budget,
        "generators": [generator.bit_generator.state for generator in generators],
    }


# Reading


class ModelReader:
    """An open model file of any format version. Each method deserializes only the entries that it needs."""

    def __init__(self, reader: archive.ArchiveReader, custom_objects: Mapping[str, Any]) -> None:
        migrate_content(reader, MODEL_MIGRATIONS)
        self._reader = reader
        self._custom_objects = custom_objects

    def read_policy(self) -> PolicyRecord:
        """Return the saved policy."""
        return PolicyRecord(
            observation_space=deserialize_space(self._read_entry("observation_space")),
            action_space=deserialize_space(self._read_entry("action_space")),
            feature_names=self._read_entry("feature_names"),
            vocabulary=self._read_entry("vocabulary") or Vocabulary(),
            fit_report=self._read_entry("fit_report"),
            q=self._read_entry("q"),
        )

    def read_algorithm(self) -> str:
        """Return the name of the agent's algorithm. Raise `ValueError` if the file contains no agent."""
        if "algorithm" not in self._reader.content:
            raise ValueError("it contains a policy but no agent; open it with Policy.load")
        return str(self._read_entry("algorithm"))

    def read_agent(self) -> AgentRecord:
        """Return the saved agent."""
        counters, progress = _deserialize_progress(self._read_entry("progress"))
        return AgentRecord(
            algorithm=self.read_algorithm(),
            dictionary=self._read_entry("dictionary"),
            arguments=self._read_entry("arguments"),
            counters=counters,
            progress=progress,
            normalisation=self._read_entry("normalisation"),
        )

    def read_agent_entries(self, policy: PolicyRecord) -> dict[str, Any]:
        """Return the agent's entries, or an empty dict if `policy` has other spaces, feature names or labels.

        The entries stay serialized, so that they need no `custom_objects`.
        """
        is_same_task = (
            deserialize_space(self._read_entry("observation_space")) == policy.observation_space
            and deserialize_space(self._read_entry("action_space")) == policy.action_space
            and self._read_entry("feature_names") == policy.feature_names
            and (self._read_entry("vocabulary") or Vocabulary()) == policy.vocabulary
        )
        return {
            key: self._reader.unpack(self._reader.content[key])
            for key in AGENT_ENTRIES
            if is_same_task and key in self._reader.content
        }

    def read_checkpoint_id(self) -> str | None:
        """Return the id that links this model to its buffer, or None if it was saved without one."""
        return self._read_entry("pairing")

    def read_embedded_buffer(self) -> BufferRecord | None:
        """Return the buffer that is stored in the model file itself, or None."""
        data = self._read_entry("experience")
        return BufferRecord(data, 0, self.read_checkpoint_id(), dict(self._read_entry("labels"))) if data else None

    def has_memory(self) -> bool:
        """Return whether the file contains an agent with `memory=True`."""
        return bool(self._reader.content.get("arguments", {}).get("memory"))

    def _read_entry(self, key: str) -> Any:
        return deserialize_value(self._reader.unpack(self._reader.content[key]), self._custom_objects)


def read_buffer(file: archive.File) -> BufferRecord:
    """Return the buffer in `file`, of any format version."""
    with archive.read(file, "buffer") as reader:
        migrate_content(reader, BUFFER_MIGRATIONS)
        data = deserialize_value(reader.unpack(reader.content["transitions"]), {})
        if data.observations.ndim != 2 or data.next_observations.shape != data.observations.shape:
            raise ValueError(
                f"its observations have shape {data.observations.shape} and its next_observations "
                f"{data.next_observations.shape}, but both must have one shape (n, d); use an intact copy"
            )
        return BufferRecord(
            data, int(reader.content["capacity"]), reader.content["pairing"], dict(reader.content["labels"])
        )


def read_checkpoint_id(file: archive.File, kind: str = "buffer") -> str | None:
    """Return the checkpoint id of `file`, or None, without reading its arrays. `kind` is "buffer" or "model"."""
    with archive.read(file, kind) as reader:
        return str(reader.content.get("pairing") or "") or None


def deserialize_value(saved: Any, custom_objects: Mapping[str, Any]) -> Any:
    """Return the value that `serialize_value` converted to `saved`.

    Only the classes in TYPE_REGISTRY and in `custom_objects` are ever instantiated.
    """
    if isinstance(saved, list | tuple):
        return type(saved)(deserialize_value(item, custom_objects) for item in saved)
    if not isinstance(saved, dict):
        return saved
    if "$function" in saved:
        description = f"function of width {saved['width']}" if saved["width"] else "function"
        return _get_custom_object(saved["$function"], description, custom_objects)
    values = {key: deserialize_value(item, custom_objects) for key, item in saved.items()}
    name = values.pop("$class", None) or values.pop("$type", None)
    if name is None:
        return values
    if "$class" in saved or not _is_builtin(name, set(values), custom_objects):
        return _get_custom_object(name, "class", custom_objects)(**values)
    python_type, attributes = TYPE_REGISTRY[name]
    return python_type(**{attribute: values[key] for key, attribute in attributes.items()})


def _is_builtin(name: str, keys: set[str], custom_objects: Mapping[str, Any]) -> bool:
    """Return whether a `$type` node with this `name` and these `keys` is a class in TYPE_REGISTRY.

    Before format 5, a user's class was a `$type` too, so only its keys distinguish it from a built-in of the same name.
    A built-in of an older format can have obsolete keys, so extra keys matter only if `name` is in `custom_objects`.
    """
    if name not in TYPE_REGISTRY:
        return False
    expected_keys = set(TYPE_REGISTRY[name].attributes)
    return keys == expected_keys or (keys > expected_keys and name not in custom_objects)


def deserialize_space(saved: dict[str, Any]) -> spaces.Space:
    """Return the space that `serialize_space` converted to `saved`."""
    match saved["kind"]:
        case "Dict":
            return spaces.Dict([(key, deserialize_space(child)) for key, child in saved["items"]])
        case "Tuple":
            return spaces.Tuple([deserialize_space(child) for child in saved["items"]])
        case "Box":
            return spaces.Box(saved["low"], saved["high"], saved["low"].shape, saved["low"].dtype)
        case "Discrete":
            return spaces.Discrete(int(saved["n"]), start=int(saved["start"]), dtype=saved["n"].dtype)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(saved["n"], saved["n"].dtype, start=saved["start"])
        case "MultiBinary":
            return spaces.MultiBinary(saved["n"])
    raise ValueError(f"it has a space of the unknown kind {saved['kind']!r}; use an intact copy")


def _deserialize_progress(saved: Mapping[str, Any]) -> tuple[Counters, Progress]:
    episodes = [(float(episode["r"]), int(episode["l"])) for episode in saved["episodes"]]
    counters = Counters(int(saved["num_timesteps"]), int(saved["episode_num"]), int(saved["n_updates"]), episodes)
    progress = Progress(
        step_count=int(saved["steps_taken"]),
        next_fit_step=int(saved["next_fit"]),
        deployed_at=int(saved["deployed_at"]),
        task_started_at=int(saved["task_started_at"]),
        is_reward_informative=saved["has_signal"],
        exploration_step_budget=float(saved["scout_credit"]),
    )
    generators = [progress.explore_rng, progress.fit_rng, progress.predict_rng]
    for generator, state in zip(generators, saved["generators"], strict=True):
        generator.bit_generator.state = state
    return counters, progress


def _get_custom_object(name: str, description: str, custom_objects: Mapping[str, Any]) -> Any:
    if name not in custom_objects:
        raise archive.MissingObjectError(
            f"This model uses {name!r}, your own {description}, and files contain no code: "
            f"pass it as load(..., custom_objects={{{name!r}: ...}})."
        )
    return custom_objects[name]
