"""When dropped rows are too many to go on, and what is said then."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from rlhf_api.data import Data, Use
from rlhf_api.outcomes import InvalidData
from rlhf_trainer.data.index import RowIndex

REASONS_SHOWN = 4


def refuse_many_faults(index: RowIndex, settings: Data, listing: str) -> None:
    if (faulty := index.count_dropped(faulty_only=True)) > settings.max_dropped_fraction * index.rows_read:
        raise InvalidData(
            f"{faulty:,} of {index.rows_read:,} rows cannot be used, which is more than spec.data.maxDroppedFraction "
            f"({settings.max_dropped_fraction:g}), such as {_place(next(index.dropped(faulty_only=True)))}: "
            f"{_why(index.reasons(faulty_only=True))}. Mend or remove them; {listing} lists each."
        )


def all_dropped(index: RowIndex, use: Use) -> InvalidData:
    first = next(entry for entry in index.dropped() if entry["use"] == use)
    reasons = Counter(entry["reason"] for entry in index.dropped() if entry["use"] == use)
    return InvalidData(
        f"Every row for {use} was dropped, such as {_place(first)}: {_why(dict(reasons.most_common()))}. "
        "Mend the rows, or raise that limit in spec.data."
    )


def _place(entry: Mapping[str, Any]) -> str:
    unit = "line" if "line" in entry else "row"
    return f"{entry['file']}, {unit} {entry[unit]}"


def _why(reasons: Mapping[str, int]) -> str:
    return "; ".join(f"in {count:,}, {reason}" for reason, count in list(reasons.items())[:REASONS_SHOWN])
