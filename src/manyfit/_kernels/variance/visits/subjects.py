"""A batch's rows as a table of visits by subjects, in which a missed visit is zeros."""

from typing import NamedTuple

from ...._jit.decorators import inlined, kernel
from ...._jit.lanes import Lanes, Mask, maximum, splat, where
from ...._jit.views import Arena, Matrix, Vector, columns_of, fill, new_matrix, part, submatrix
from ...batch.problems import lane_total
from ...refit.grouped import Grouping, arrange, arranged_rows, stretch
from ...refit.resident import RESIDUAL, WEIGHT, Resident

# The rows of the table of arranged columns.
_VISIT, _COLUMN, ARRANGED_ROWS = range(3)


class Subjects(NamedTuple):
    """Each row of these is a cell of a small matrix, by rows, with a value for each subject.

    The small matrices have a row for each visit. `criterion.py` defines the letters.
    """

    present: Matrix  # 1 or 0
    given: Matrix  # [X y]
    whitened: Matrix  # U
    rotation: Matrix  # R
    precision: Matrix  # A
    leverage: Matrix  # B
    square: Matrix  # workspace, as large as A
    row: Matrix  # and as one row of A or of U
    columns: int  # of [X y]
    spread: bool


class Attendance(NamedTuple):
    subjects: Lanes
    repeats: Mask  # where a subject has one visit twice


@kernel
def new_subjects(arena: Arena, visits: int, columns: int, count: int, spread: bool) -> Subjects:
    return Subjects(
        present=new_matrix(arena, visits, count),
        given=new_matrix(arena, visits * columns, count),
        whitened=new_matrix(arena, visits * columns, count),
        rotation=new_matrix(arena, visits * visits, count),
        precision=new_matrix(arena, visits * visits, count),
        leverage=new_matrix(arena, visits * visits, count),
        square=new_matrix(arena, visits * visits, count),
        row=new_matrix(arena, max(visits, columns), count),
        columns=columns,
        spread=spread,
    )


@inlined
def first_subjects(room: Subjects, count: int) -> Subjects:
    return Subjects(
        columns_of(room.present, 0, count),
        columns_of(room.given, 0, count),
        columns_of(room.whitened, 0, count),
        columns_of(room.rotation, 0, count),
        columns_of(room.precision, 0, count),
        columns_of(room.leverage, 0, count),
        columns_of(room.square, 0, count),
        columns_of(room.row, 0, count),
        room.columns,
        room.spread,
    )


@inlined
def at_visit(table: Matrix, visit: int, width: int) -> Matrix:
    """One row of the small matrices, which have this width."""
    return submatrix(table, visit * width, (visit + 1) * width, table.width)


@inlined
def response_at(subjects: Subjects, table: Matrix, visit: int) -> Vector:
    """The last column of [X y], or of U."""
    return table[(visit + 1) * subjects.columns - 1]


@kernel
def over_subjects(subjects: Subjects, values: Vector) -> Lanes:
    total = splat(0.0)
    for i in range(values.size):
        total += values[i]
    return lane_total(subjects.spread, total)


@kernel
def _deal_column(
    grouping: Grouping, arranged: Matrix, table: Matrix, column: int, width: int
) -> None:
    """Add each arranged row's value to its subject's cell for its visit."""
    visits = arranged[_VISIT]
    values = arranged[_COLUMN]
    for visit in range(table.size // width):
        target = table[visit * width + column]
        for subject in range(target.size):
            start, stop = stretch(grouping, subject)
            total = splat(0.0)
            for i in range(start, stop):
                total += where(visits[i] == visit, values[i], 0.0)
            target[subject] = total


@inlined
def load_subjects(
    grouping: Grouping, rows: Resident, visits: Vector, room: Matrix, subjects: Subjects
) -> Attendance:
    """The rows must have been multiplied by their weights' roots."""
    arranged = columns_of(room, 0, arranged_rows(grouping))
    values = arranged[_COLUMN]
    arrange(grouping, visits, arranged[_VISIT])
    for j in range(subjects.columns):
        arrange(grouping, rows.basis[j] if j < rows.basis.size else rows.data[RESIDUAL], values)
        _deal_column(grouping, arranged, subjects.given, j, subjects.columns)
    arrange(grouping, rows.data[WEIGHT], values)
    for i in range(values.size):
        values[i] = where(values[i] != 0.0, 1.0, 0.0)
    _deal_column(grouping, arranged, subjects.present, 0, 1)

    attended = part(values, 0, subjects.present.width)
    repeats = splat(0.0)
    fill(attended, 0.0)
    for visit in range(subjects.present.size):
        for i in range(attended.size):
            attended[i] = maximum(attended[i], subjects.present[visit, i])
            repeats += where(subjects.present[visit, i] > 1.0, 1.0, 0.0)
    return Attendance(over_subjects(subjects, attended), lane_total(subjects.spread, repeats) > 0.0)
