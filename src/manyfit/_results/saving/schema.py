"""The numbers in a saved fit, by name, shape and dtype. Kernels trust them, so all are checked."""

import math
from typing import Any

import numpy as np

from ..._engine.panels.chunk import NUMBER
from ..._engine.panels.ragged import Ragged
from ..._engine.tables import Tables, from_arrays, to_arrays
from ..._inputs.keys.effects import absorbed_of
from ..._spec import POWER_BASIS, SPECS
from ..description import Description


def expect_array(array: Any, shape: tuple, dtype: Any = np.float64) -> None:
    if type(array) is not np.ndarray or (array.shape, array.dtype) != (shape, dtype):
        raise ValueError(f"an array should be {np.dtype(dtype)} of shape {shape}")


def _check_ragged(stored: Ragged, count: int, width: int) -> None:
    expect_array(stored.sizes, (count,), np.int64)
    expect_array(stored.values, (stored.sizes.sum(), width))
    if (stored.sizes < 0).any():
        raise ValueError("a fit has fewer than no rows of an output")


def _check_effects(stored: Ragged, description: Description) -> None:
    numbers = stored.values[:, NUMBER]
    end = absorbed_of(description.effects).numbers()[-1]
    if not ((numbers >= 0) & (numbers < end)).all():
        raise ValueError("its effects do not match their levels")


def of_fit(tables: Tables, description: Description) -> dict[str, Any]:
    return {"description": description, "numbers": to_arrays(tables), "outputs": tables.outputs}


def to_tables(state: dict[str, Any]) -> Tables:
    description = state["description"]
    numbers = state["numbers"]
    count = math.prod(description.shape)
    terms = len(description.terms)
    regressors = terms - description.intercept
    factors = len(numbers["origin"])
    slots = numbers["slots"]
    triangle = (regressors + 1) * (regressors + 2) // 2
    if regressors > 1 and not np.size(numbers["inverse_factor"]):
        triangle = 0
    schema: dict[str, tuple] = {
        "coef": ((count, terms),),
        "stderr": ((count, terms),),
        "status": ((count,), np.uint16),
        "rank": ((count,), np.int32),
        "centred": ((count,), bool),
        "origin": ((factors, regressors),),
        "inverse_factor": ((factors, triangle),),
        "slots": ((count if len(slots) else 0,), np.int64),
    }
    for name in {*numbers, "nobs", "level", "residual_norm", "explained_norm"}:
        expect_array(numbers[name], *schema.get(name, [(count,)]))
    if description.estimator not in SPECS:
        raise ValueError(f"there is no mf.{description.estimator}; a newer manyfit may have it")
    for name, array in state["outputs"].items():
        if (output := description.spec.output(name)) is None:
            raise ValueError(f"mf.{description.estimator} has no output {name}")
        if output.per == "ragged":
            holds_effects = name == "effect_values"
            _check_ragged(array, count, 3 if holds_effects else array.values.shape[-1])
            if holds_effects:
                _check_effects(array, description)
            continue
        shape = array.shape[1:] if output.per == "any" else output.shape(terms, regressors)
        expect_array(array, (count, *shape), np.int64 if output.whole else np.float64)
    if not (0 <= slots.min() <= slots.max() < factors if len(slots) else factors >= count):
        raise ValueError("a fit has no factor")
    if POWER_BASIS.name in state["outputs"] and description.inputs != 1:
        raise ValueError("its description does not match its tables")
    if hasattr(description.coding, "check"):
        description.coding.check(description)
    return from_arrays(numbers, state["outputs"])
