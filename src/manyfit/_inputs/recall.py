"""What a fit keeps of its input, so that its methods know the same columns and rows again."""

from typing import Any

from .sample import Sample


def remember(sample: Sample) -> tuple[dict[str, Any], dict[str, Any]]:
    """A description's `used` and `memory`."""
    options, keys = sample.options, sample.keys
    given = {"weights": options.weights, "offset": options.offset, "on": options.on}
    used: dict[str, Any] = {
        name: value if isinstance(value, str) else None
        for name, value in given.items()
        if value is not None
    }
    if keys is not None:
        used["by"] = list(keys.names) if keys.named else None
    return used, {}
