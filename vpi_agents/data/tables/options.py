"""The options for reading a table, the default names of its columns, and the matching of column names."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

ColumnNames = str | Sequence[str] | None
END_FLAG_ROLES = ("terminated", "truncated", "done")
END_MODES = ("terminated", "truncated", "every-row")

# The space-separated column names that each role matches by default. Roles and names are tried in this order.
DEFAULT_NAMES = {
    "propensity": "propensity propensities propensity_score pscore action_prob action_probability",
    "mask": "action_mask action_masks mask masks",
    "action": "action actions act a",
    "reward": "reward rewards rew r",
    "cost": "cost costs",
    "terminated": "terminated terminal terminals termination terminations is_terminal",
    "truncated": "truncated timeout timeouts truncation truncations time_limit",
    "done": "done dones is_done",
    "episode": "episode episode_id episode_index episodes ep eps_id trajectory trajectory_id traj traj_id run_id",
    "time": "timestamp datetime date_time date",
    "next_observation": "next_observation next_observations next_obs next_state next_states new_obs new_state",
    "observation": "observation observations obs state states s",
}


@dataclass(frozen=True)
class TableOptions:
    """The keywords of `Transitions.from_table`, which docs/tables.md explains. `ColumnNames` fields name columns."""

    observation: ColumnNames = None
    next_observation: ColumnNames = None
    action: ColumnNames = None
    reward: ColumnNames = None
    cost: ColumnNames = None
    terminated: ColumnNames = None
    truncated: ColumnNames = None
    done: ColumnNames = None
    episode: ColumnNames = None
    time: ColumnNames = None
    mask: ColumnNames = None
    propensity: ColumnNames = None
    categories: ColumnNames = None
    ends: str | None = None
    time_limit: int | None = None
    action_names: Sequence[Any] | None = None
    decimal: str | None = None
    dayfirst: bool | None = None
    encoding: str = "utf-8-sig"
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.ends not in (None, *END_MODES):
            raise ValueError(f"ends={self.ends!r} is invalid: use one of {', '.join(END_MODES)}.")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal={self.decimal!r} is invalid: use '.' or ','.")
        if self.reward and self.cost:
            raise ValueError(
                f"reward={self.reward!r} and cost={self.cost!r} are mutually exclusive: "
                "pass one, or put their difference in a column."
            )

    def get_column_names(self, role: str) -> list[str]:
        """Return the column names that were passed for `role`, as a list that is empty if there are none."""
        names = getattr(self, role)
        return [str(name) for name in (names if isinstance(names, list | tuple) else [names]) if name not in ("", None)]


def format_option(name: str, value: Any) -> str:
    """Format the option `name` with `value` as both a Python keyword and a command-line option."""
    arguments = (value or [""]) if isinstance(value, list) else [str(value)]
    return f"{name}={value!r} (--{name.replace('_', '-')} {shlex.join(arguments)})"


@lru_cache(maxsize=2**16)
def normalize_name(name: str) -> str:
    """Return `name` in snake case, without punctuation or a trailing unit in brackets."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip()).casefold().replace("'", "_prime")
    text = re.sub(r"(?<=\S)\s*[(\[][^\d)\]][^)\]]*[)\]]$", "", text)
    return re.sub(r"[\W_]+", "_", text).strip("_") or text


def get_root_name(column: str) -> str:
    """Return the normalized name of the object that `column` is a field of: state for state.x."""
    return normalize_name(column.partition(".")[0])


def match_columns(columns: Sequence[str], name: str) -> list[str]:
    """Return those of `columns` that `name` refers to.

    The first rule that matches decides: the exact name, the normalized name, numbered columns such as name_0 and name_1
    (sorted by number), and fields such as name.x and name.y.
    """
    normalized_matches = [column for column in columns if normalize_name(column) == normalize_name(name)]
    exact_matches = [column for column in normalized_matches if column == name]
    pattern = re.compile(rf"{re.escape(normalize_name(name))}_?(\d+)")
    numbers = {column: int(match[1]) for column in columns if (match := pattern.fullmatch(normalize_name(column)))}
    fields = [column for column in columns if "." in column and get_root_name(column) == normalize_name(name)]
    return exact_matches or normalized_matches or sorted(numbers, key=numbers.__getitem__) or fields
