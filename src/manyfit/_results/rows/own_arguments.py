"""An estimator's own arguments for new rows: as given now, or else the columns that were named."""

from typing import Any

from ..._engine.data import FREQUENCY, Block
from ..._inputs.containers.labels import Label
from ..._inputs.further import read_frequencies
from ..._inputs.keys.combinations import list_keys, read_combinations
from .new_rows import NewRows
from .positions import recall_argument


def recall(rows: NewRows, name: str, value: Any) -> Any:
    """None if the fit had no such argument."""
    description = rows.statistics.description
    if name not in description.used and value is not None:
        raise ValueError(f"The fit did not use {name}=; leave it out.")
    assert rows.source is not None
    return recall_argument(description, rows.source, name, value, True)


def recall_combinations(rows: NewRows, name: str, value: Any) -> tuple[Label, Block] | None:
    """The levels of one key or of several together, and each row's number."""
    if (found := recall(rows, name, value)) is None:
        return None
    assert rows.source is not None
    are_named_columns = value is None and isinstance(found, list)
    keys = found if are_named_columns else list_keys(rows.source, rows.shapes, found, name)
    return read_combinations(rows.statistics.runner(), rows.source, rows.shapes, keys, name)


def recall_frequencies(rows: NewRows, copies: Any) -> dict[str, Block]:
    """As a named column, if there are any."""
    assert rows.source is not None
    if copies is None:
        copies = rows.statistics.description.memory.get(FREQUENCY)
    return {} if copies is None else {FREQUENCY: read_frequencies(rows.source, copies, rows.shapes)}
