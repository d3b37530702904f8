"""Reads `near=`, and finds the predictors that lie within its distance of each response."""

from typing import Any, NamedTuple

import numpy as np

from ..._checks import is_number
from ..._inputs.containers.frames import has_own_index, is_frame, is_tabular, library_of, wrap
from ..._inputs.containers.source import read_block
from ..._inputs.keys.groups import as_key_column
from .chromosomes import chromosome_and_position, number_chromosomes
from .tiles import Windows

_FORM = "(positions_of_G, positions_of_Y, distance)"


class Positions(NamedTuple):
    """Of G's or of y's columns. One with no position is on no chromosome, and near nothing."""

    chromosomes: np.ndarray  # their numbers, which both kinds share, or -1
    along: np.ndarray


class Nearness(NamedTuple):
    predictors: Positions
    responses: Positions
    distance: float
    doubt: str | None = None  # a warning, if the sides may name their chromosomes differently

    def of_predictors(self, first: int, count: int) -> "Nearness":
        some = Positions(*(own[first : first + count] for own in self.predictors))
        return self._replace(predictors=some)

    def windows(self) -> Windows:
        # Complex numbers sort by their real parts, and then by their imaginary ones.
        def keys(positions: Positions, shift: float = 0.0) -> np.ndarray:
            found = positions.chromosomes.astype(complex)
            found.imag = positions.along + shift
            return found

        predictors = np.argsort(keys(self.predictors), kind="stable")
        responses = np.argsort(keys(self.responses), kind="stable")
        in_order = keys(self.predictors)[predictors]
        starts = np.searchsorted(in_order, keys(self.responses, -self.distance)[responses])
        stops = np.searchsorted(in_order, keys(self.responses, self.distance)[responses], "right")
        unplaced = self.responses.chromosomes[responses] < 0
        starts[unplaced] = stops[unplaced] = 0
        return Windows(predictors, responses, starts, stops)


def _in_order_of_names(given: Any, names: np.ndarray | None, name: str) -> Any:
    """Positions that are labelled by text are matched to the columns' names."""
    if library_of(given) == "xarray" and getattr(given, "ndim", 0) == 1:
        given = given.to_pandas()
    if names is None or not has_own_index(given):
        return given
    labels = given.index.tolist()
    spelt = list(map(str, labels))
    if spelt == list(names):
        return given
    if not any(isinstance(label, str) for label in labels):
        if set(spelt) == set(names):  # numbers may be names, or may be left over from a sort
            raise ValueError(
                f"The index of {name} has the columns' numbers in another order. Align it with "
                ".loc[columns], or pass .reset_index(drop=True) to match them by place."
            )
        return given
    if not given.index.is_unique:
        raise ValueError(f"The index of {name} repeats a name; give each column one position.")
    places = given.index.get_indexer(names)
    if (places < 0).any():
        raise ValueError(
            f"The index of {name} lacks the column {names[places.argmin()]!r}. Index it by the "
            "columns' names, or pass an array in their order."
        )
    return given.iloc[places]


def _read_side(given: Any, count: int, names: Any, name: str) -> tuple[Any, np.ndarray]:
    """The chromosomes, if there are any, and the positions along them."""
    parts = [given]
    if isinstance(given, tuple) and len(given) == 2 and (count == 1 or np.ndim(given[1])):
        parts = list(given)
    parts = [_in_order_of_names(part, names, name) for part in parts]
    if is_tabular(parts[0]) and is_frame(frame := wrap(parts[0], name)):
        columns = chromosome_and_position(frame, name) if len(frame.columns) == 2 else frame.columns
        parts = [frame[column].to_native() for column in columns] + parts[1:]
    parts = [part if np.ndim(part) else [part] for part in parts]
    if len(parts) not in (1, 2) or any(np.shape(part) != (count,) for part in parts):
        shapes = ", ".join(str(np.shape(part)) for part in parts)
        raise ValueError(
            f"{name} must have a number for each of the {count:,} columns, or be two columns of "
            f"(chromosome, position). It has the shape {shapes}."
        )
    block = read_block(parts[-1], name, "D")
    if np.isinf(along := block.floats()).any():
        raise ValueError(f"{name} has an infinite position; pass NaN for one that is unknown.")
    return as_key_column(parts[0], name) if len(parts) == 2 else None, along


def read_nearness(near: Any, counts: tuple[int, int], names: tuple[Any, Any]) -> Nearness:
    """`counts` and `names` are those of G's and of y's columns."""
    if not isinstance(near, tuple | list) or len(near) != 3:
        raise TypeError(f"near must be {_FORM}.")
    distance = near[2]
    if not (is_number(distance) and distance >= 0):
        raise ValueError(f"near is {_FORM}, and its distance is {distance!r:.40}; pass 0 or more.")
    sides = zip(near, counts, names, ("positions_of_G", "positions_of_Y"), strict=False)
    given, along = zip(*(_read_side(*side) for side in sides), strict=True)
    if (given[0] is None) != (given[1] is None):
        raise ValueError("near= has chromosomes for only one of G and y; pass them for both.")
    codes, doubt = ([0, 0], None) if given[0] is None else number_chromosomes(*given)
    of_predictors, of_responses = (
        Positions(np.where(np.isnan(own), -1, chromosomes), np.nan_to_num(own))
        for chromosomes, own in zip(codes, along, strict=True)
    )
    return Nearness(of_predictors, of_responses, float(distance), doubt)
