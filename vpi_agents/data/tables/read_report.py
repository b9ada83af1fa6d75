"""The record of how each row and each column of a table was used."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..schema import format_list


@dataclass(frozen=True, eq=False)
class ReadReport:
    """Reports how a table was read. Each row below the header is in either `used` or `left_out`.

    A row is identified by its number, or by (file, number) if there are several files.

    name: the name of the source.
    used: the row of each transition, in the order of the transitions.
    left_out: the dropped rows, keyed by the reason.
    notes: lines that describe the column roles, the labels and the episodes.
    """

    name: str
    used: Sequence[Any]
    left_out: dict[str, Sequence[Any]]
    notes: list[str]

    def tally(self) -> str:
        """Return one line that counts the rows, the transitions, and the dropped rows for each reason."""
        dropped_counts = [f"{len(rows):,} {reason}" for reason, rows in self.left_out.items()]
        row_count = len(self.used) + sum(map(len, self.left_out.values()))
        return f"{row_count:,} rows: " + "; ".join([f"{len(self.used):,} transitions", *dropped_counts])

    def __str__(self) -> str:
        dropped_lines = [
            f"rows {reason}: {format_list([*map(format_row_id, rows[:21])])}" for reason, rows in self.left_out.items()
        ]
        return "\n  ".join([f"Read {self.name}, {self.tally()}", *self.notes, *dropped_lines])


def format_row_id(row_id: Any) -> str:
    """Format `row_id`, a row number or a (file, number) pair, for a message."""
    return f"{row_id[1]} of {row_id[0]}" if isinstance(row_id, tuple) else str(row_id)
