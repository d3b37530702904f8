"""Optional dependencies, imported on first use."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise
        command = f'`pip install ".[{extra}]"` in a clone of manyfit'
        if package in ("polars", "pyarrow"):  # they are the caller's choice, and in no extra
            command = f"`pip install {package}`"
        raise ModuleNotFoundError(
            f"This needs {package}. Install it with {command}.", name=package
        ) from None
