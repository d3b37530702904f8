"""What a fit remembers of its model, and how it reads predictors."""

import dataclasses
import inspect
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._engine.data import Block, Data
from ..._engine.tracing.frozen import Frozen
from ..._inputs.containers.cubes import CubeCoding
from ..._inputs.containers.source import PlainCoding, Source
from ..._inputs.formula.coding import as_frame
from ..._results.description import Description
from ..._results.saving.schema import expect_array
from ..._results.saving.storage import storable
from .marks import Marks, are_alike, check_marks, mark_formula, mark_model
from .models import Model, prepare_model
from .points import Curve


def parameter_names(model: Any, count: int, takes_y: bool = False) -> tuple[str, ...]:
    """Those of the `count` arguments after x, or after y and x. A `*p` gives p[0], p[1], ..."""
    leading = 2 if takes_y else 1
    function = getattr(model, "py_func", model)
    if not isinstance(function, types.FunctionType):
        raise TypeError(
            f"model is a {type(model).__name__}; pass a plain function, model(x, a, b, ...)."
        )
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*range(leading + count)).arguments
    except TypeError:
        raise ValueError(
            f"p0 has {count} values, which does not suit the model's parameters {signature}."
        ) from None
    names = []
    for name, value in bound.items():
        names += [f"{name}[{k}]" for k in range(len(value))] if isinstance(value, tuple) else [name]
    return tuple(names[leading:])


@storable
@dataclasses.dataclass
class CurveCoding:
    """Reads predictors, and holds the model as it was when it was fitted."""

    time_unit: str
    reader: PlainCoding | CubeCoding
    model: Callable | None
    jac: Callable | None
    bounds: np.ndarray
    inputs: int = 0  # the number of predictors, once the first rows are read
    takes_y: bool = False  # the model is a likelihood
    mean: Callable | None = None  # a likelihood's, for predictions
    marks: Marks | None = None  # in a file, by which to know the functions again
    _model: Model | None = None
    _rows: Data | None = None  # a copy of the fitted ones, if they are few

    def __getstate__(self) -> dict:
        return vars(self) | {"_model": None, "_rows": None}

    def without_code(self) -> "CurveCoding":
        marks = (self.marks or {}) | self._marks()
        return dataclasses.replace(self, model=None, jac=None, mean=None, marks=marks)

    def _marks(self) -> Marks:
        """Of the functions that it has."""
        count = self.bounds.shape[1]
        if self.model is None:
            return {}
        if not self.takes_y:
            return {"model": mark_model(self.prepared())}
        marks = {"model": mark_formula(self.model, self.inputs, count, takes_y=True)}
        if self.mean is not None:
            marks["mean"] = mark_formula(self.mean, self.inputs, count, takes_y=False)
        return marks

    def check(self, description: Description) -> None:
        """After loading."""
        expect_array(self.bounds, (2, len(description.terms)))
        if self.inputs != description.inputs:
            raise ValueError("its description does not match its tables")
        check_marks(self.marks)

    def attach(self, model: Callable, jac: Any, mean: Any, terms: tuple[str, ...]) -> None:
        """Give a loaded fit its functions back."""
        if (names := parameter_names(model, len(terms), self.takes_y)) != terms:
            raise ValueError(f"The model's parameters are {names}, and the fit's are {terms}.")
        self.model = model
        self.jac = jac
        self.mean = mean
        saved = self.marks or {}  # an old file has none
        for name, mark in self._marks().items() if saved else ():
            if name in saved and not are_alike(saved[name], mark):
                raise ValueError(
                    f"{name}= is not the function that was fitted: {getattr(self, name).__name__} "
                    "has other values. Pass that one, with any constants as they were then."
                )

    def prepared(self) -> Model:
        if self.model is None:
            raise ValueError("A saved fit holds no code; pass its function to mf.load as model=.")
        if self._model is None:
            jac = self.jac and Frozen.of(self.jac)
            self._model = prepare_model(
                Frozen.of(self.model), jac, self.inputs, self.bounds.shape[1]
            )
        return self._model

    def curve(self) -> Curve:
        return self.prepared().curve(self.bounds)

    def read(self, X: Any, y: Any, with_response: bool, groups: Any = None) -> Source:
        X = as_frame(X).to_native() if isinstance(X, dict) else X
        several = isinstance(X, tuple) and not isinstance(self.reader, CubeCoding)
        if several and all(np.ndim(x) for x in X):
            source = self._read_several(X, y, with_response)
        else:
            source = self.reader.read(X, y, with_response, groups)
        if not self.inputs:
            self.inputs = len(source.names)
            self.reader = source.coding  # type: ignore[assignment]
        source.coding = self
        return source

    def _read_several(self, X: tuple, y: Any, with_response: bool) -> Source:
        """A tuple of predictors, whose batch axes broadcast."""
        source, *others = (
            self.reader.read(x, y, with_response and k == 0) for k, x in enumerate(X)
        )
        blocks: list[Block] = [block for part in (source, *others) for block in part.regressors]
        if len({block.values.shape[-2] for block in blocks}) > 1:
            raise ValueError(
                f"The predictors have shapes {[np.shape(x) for x in X]}; their last axes must "
                "match."
            )
        ndim = max(block.values.ndim for block in blocks)
        source.regressors = [
            block.at((None,) * (ndim - block.values.ndim) + (...,)) for block in blocks
        ]
        source.indexed += [pair for part in others for pair in part.indexed]
        source.names = tuple(f"x{k + 1}" for k in range(len(blocks)))
        source.coding = self.reader
        return source
