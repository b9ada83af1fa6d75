"""Migrations from older file formats. Each edits a file's header in place, from one format version to the next.

All strings here are saved keys and values of released formats, and never change.
"""

from collections.abc import Callable, Mapping

import numpy as np

from ..data import archive

FORMAT_VERSION = 5


def migrate_content(
    reader: archive.ArchiveReader, migrations: Mapping[int, Callable[[archive.ArchiveReader], None]]
) -> None:
    """Upgrade `reader.content` in place to FORMAT_VERSION. `migrations` is keyed by the version that each reads."""
    if reader.version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"it has format {reader.version}, newer than {FORMAT_VERSION}; upgrade vpi-agents")
    for version, migration in migrations.items():
        if version >= reader.version:
            migration(reader)


def _migrate_model_from_1(reader: archive.ArchiveReader) -> None:
    for removed_argument in ("averaged", "max_cut"):
        reader.content.get("arguments", {}).pop(removed_argument, None)


def _migrate_model_from_2(reader: archive.ArchiveReader) -> None:
    reader.content |= {"pairing": None, "vocabulary": None, "fit_report": None}
    if experience := reader.content.setdefault("experience", None):
        experience |= {"extras": {}, "layout": None}
    transition_count = 0
    if progress := reader.content.get("progress"):
        progress |= {"next_fit": progress["steps_taken"] + progress["steps_to_fit"], "scout_credit": 0.0}
        transition_count = progress["experience_rows"] or min(
            progress["steps_taken"], reader.content["arguments"]["buffer_size"]
        )
    if q := reader.content["q"]:
        q["relevance"]["eligible"] = np.ones(len(reader.unpack(q["relevance"]["supported"])), bool)
        example_state = reader.unpack(q.pop("example")).astype(float).ravel()
        q |= {
            "rows": transition_count,
            "table_pairs": 0,
            "legality": None,
            "blended": None,
            "habit": None,
            "is_from_log": q["coverage"] is not None,
            "spread": {"$type": "Spread", "centre": example_state, "scale": np.full_like(example_state, np.nan)},
        }


def _migrate_model_from_3(reader: archive.ArchiveReader) -> None:
    if progress := reader.content.get("progress"):
        progress |= {"deployed_at": progress["steps_taken"], "has_signal": None}
        progress.pop("rewards", None)
        progress.pop("trial", None)
        reader.content["arguments"] = _drop_obsolete_arguments(reader.content["arguments"])
    if q := reader.content["q"]:
        q |= {"noise": 0.0, "memory": None, "familiar": None}
        if q["habit"]:
            q["habit"] |= {"scatter": np.zeros(0), "draws": False}
        if not q["is_from_log"]:
            reader.content["fit_report"] = None  # it evaluated a policy that `learn` had since replaced
    if report := reader.content["fit_report"]:
        new_names = {"clone": "clone", "careful": "regularised", "bold": "greedy"}
        report |= {
            "account": "",
            "is_one_step": False,
            "highest_value": np.inf,
            "chosen": new_names[report["chosen"]],
            "running_value": None,
            "moved": {"$tuple": []},
        }
        for candidate in report["contenders"]["$tuple"]:
            candidate["name"] = new_names[candidate["name"]]
    if vocabulary := reader.content["vocabulary"]:
        vocabulary["filling"] = None


def _drop_obsolete_arguments(arguments: Mapping[str, object]) -> dict[str, object]:
    """Return the `arguments` of format 3 that still apply. The current defaults or the preset replace the others."""
    obsolete_names = [
        # Removed settings.
        "gap_widening",
        "improvements",
        "lengths_tried",
        "max_cuts",
        "optimism",
        "pursue_every",
        "reward_bounds",
        "rule",
        "shared_atoms",
        # Settings whose values were tuned for another learner.
        "action_ridge",
        "damping",
        "exploration_noise",
        "fit_growth",
        "max_rows",
        "ridge",
        "trace_decay",
    ]
    if arguments["preset"] not in ("paper", "fqi"):
        obsolete_names += ["iterations", "links", "max_atoms", "penalty", "selection"]
    return {name: value for name, value in arguments.items() if name not in obsolete_names}


def _migrate_model_from_4(reader: archive.ArchiveReader) -> None:
    reader.content["labels"] = {}
    if q := reader.content["q"]:
        q["is_withheld"] = False
    if progress := reader.content.get("progress"):
        report = reader.content["fit_report"]
        progress["task_started_at"] = max(progress["steps_taken"] - report["rows"], 0) if report else 0


def _migrate_buffer_from_2(reader: archive.ArchiveReader) -> None:
    reader.content["transitions"] |= {"extras": {}, "layout": None}
    reader.content |= {"capacity": 0, "pairing": None}


def _migrate_buffer_from_4(reader: archive.ArchiveReader) -> None:
    reader.content["labels"] = {}


MODEL_MIGRATIONS = {
    1: _migrate_model_from_1,
    2: _migrate_model_from_2,
    3: _migrate_model_from_3,
    4: _migrate_model_from_4,
}
BUFFER_MIGRATIONS = {2: _migrate_buffer_from_2, 4: _migrate_buffer_from_4}
