"""How the small records that methods return are printed."""

from typing import Any

import numpy as np


def plain_repr(record: Any) -> str:
    """A dataclass's or a named tuple's public fields, with NumPy's scalars as plain numbers."""
    fields = record._asdict() if hasattr(record, "_asdict") else vars(record)
    shown = (
        f"{name}={value if isinstance(value, np.generic) else repr(value)}"
        for name, value in fields.items()
        if not name.startswith("_")
    )
    return f"{type(record).__name__}({', '.join(shown)})"
