"""Vectors, matrices and triangles over raw memory, and the scratch arena they are cut from.

They are lighter than Numba's arrays: no negative indices, no stride on the last axis, and no
checks unless NUMBA_BOUNDSCHECK is set. `view[i]` of a matrix or triangle is its i-th row.
A NumPy array passed to an entry point becomes the view that its parameter is annotated with.
"""

import operator
from typing import Annotated, Any

from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import (
    NativeValue,
    lower_builtin,
    make_attribute_wrapper,
    models,
    register_model,
    unbox,
)

from .decorators import Builder, check_bounds, inlined, native
from .lanes import (
    FLOAT_VECTOR,
    I64,
    WIDTH,
    Lanes,
    Mask,
    fma,
    integers,
    lanes,
    maximum,
    splat,
    where,
)

_MEMBERS = {
    "vector": ("size",),
    "matrix": ("size", "width", "stride"),
    "triangle": ("size",),  # lower, packed by rows
}


class ViewType(types.Type):
    def __init__(self, dtype: types.Type, form: str) -> None:
        self.dtype = dtype
        self.form = form
        super().__init__(f"{form}_{dtype}")


@register_model(ViewType)
class _ViewModel(models.StructModel):
    def __init__(self, manager: Any, kind: ViewType) -> None:
        members = [(name, types.int64) for name in ("address", *_MEMBERS[kind.form])]
        super().__init__(manager, kind, members)


for _name in ("address", *_MEMBERS["matrix"]):
    make_attribute_wrapper(ViewType, _name, _name)

Vector = Annotated[Any, ViewType(lanes, "vector")]
Matrix = Annotated[Any, ViewType(lanes, "matrix")]
Triangle = Annotated[Any, ViewType(lanes, "triangle")]
IntegerVector = Annotated[Any, ViewType(integers, "vector")]
Floats = Annotated[Any, ViewType(types.float64, "vector")]
Table = Annotated[Any, ViewType(types.float64, "matrix")]
Ints = Annotated[Any, ViewType(types.int64, "vector")]
IntTable = Annotated[Any, ViewType(types.int64, "matrix")]
Int32s = Annotated[Any, ViewType(types.int32, "vector")]
Arena = Ints  # its first element counts the elements handed out

ARENA_TOO_SMALL = -1


def _struct(builder: Builder, *members: Any) -> Any:
    return cgutils.make_anonymous_struct(builder, members)


@unbox(ViewType)
def _from_array(kind: ViewType, array: Any, c: Any) -> NativeValue:
    array_type = types.Array(kind.dtype, 1 if kind.form == "vector" else 2, "A")
    unboxed = c.unbox(array_type, array)
    proxy = c.context.make_array(array_type)(c.context, c.builder, unboxed.value)
    members = [c.builder.ptrtoint(proxy.data, I64), *cgutils.unpack_tuple(c.builder, proxy.shape)]
    if kind.form == "matrix":
        members.append(c.builder.sdiv(c.builder.extract_value(proxy.strides, 0), proxy.itemsize))
    return NativeValue(_struct(c.builder, *members), is_error=unboxed.is_error)


def _index_types(kind: Any, index: Any) -> tuple[Any, Any]:
    """The type of the index after conversion, and of what it selects."""
    if isinstance(index, types.BaseTuple):
        return types.UniTuple(types.int64, 2), kind.dtype
    return types.int64, kind.dtype if kind.form == "vector" else ViewType(kind.dtype, "vector")


@infer_global(operator.getitem)
class _GetItem(AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        if not isinstance(args[0], ViewType):
            return None
        index, item = _index_types(*args)
        return item(args[0], index)


@infer_global(operator.setitem)
class _SetItem(AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        if not isinstance(args[0], ViewType):
            return None
        return types.none(args[0], *_index_types(*args[:2]))


def _select(context: Any, builder: Builder, signature: Any, values: Any) -> tuple[Any, Any]:
    """The address that an index selects, and the length of the row there if it selects one."""
    kind, index = signature.args[:2]
    address, size, *shape = (
        builder.extract_value(values[0], i) for i in range(len(values[0].type))
    )
    paired = isinstance(index, types.BaseTuple)
    i, *j = cgutils.unpack_tuple(builder, values[1]) if paired else [values[1]]
    if kind.form == "vector":
        offset = i
        width = None
    elif kind.form == "matrix":
        offset = builder.mul(i, shape[1])
        width = shape[0]
    else:
        width = builder.add(i, I64(1))
        offset = builder.lshr(builder.mul(i, width), I64(1))
    for position, limit in zip([i, *j], [size, width], strict=False):
        check_bounds(builder, builder.icmp_unsigned("<", position, limit))
    element = context.get_value_type(kind.dtype)
    pointer = builder.gep(builder.inttoptr(address, element.as_pointer()), [offset])
    return (builder.gep(pointer, j), None) if paired else (pointer, width)


@lower_builtin(operator.getitem, ViewType, types.Any)
def _get(context: Any, builder: Builder, signature: Any, values: Any) -> Any:
    pointer, width = _select(context, builder, signature, values)
    if width is None:
        return builder.load(pointer)
    return _struct(builder, builder.ptrtoint(pointer, I64), width)


@lower_builtin(operator.setitem, ViewType, types.Any, types.Any)
def _set(context: Any, builder: Builder, signature: Any, values: Any) -> Any:
    builder.store(values[2], _select(context, builder, signature, values)[0])
    return context.get_dummy_value()


def _advance(builder: Builder, view: Any, count: Any, element: Any = FLOAT_VECTOR) -> Any:
    pointer = builder.inttoptr(builder.extract_value(view, 0), element.as_pointer())
    return builder.ptrtoint(builder.gep(pointer, [count]), I64)


def _cut(builder: Builder, matrix: Any, start: Any, stop: Any, element: Any) -> Any:
    check_bounds(builder, builder.icmp_unsigned("<=", stop, builder.extract_value(matrix, 2)))
    size = builder.extract_value(matrix, 1)
    stride = builder.extract_value(matrix, 3)
    return _struct(
        builder, _advance(builder, matrix, start, element), size, builder.sub(stop, start), stride
    )


def _take(builder: Builder, arena: Any, count: Any) -> Any:
    """The aligned address of `count` more lane vectors."""
    cursor = builder.inttoptr(builder.extract_value(arena, 0), I64.as_pointer())
    used = builder.load(cursor)
    builder.store(builder.add(used, builder.mul(count, I64(WIDTH))), cursor)
    return builder.and_(_advance(builder, arena, builder.add(used, I64(WIDTH)), I64), I64(-64))


def _triangular_number(builder: Builder, size: Any) -> Any:
    return builder.lshr(builder.mul(size, builder.add(size, I64(1))), I64(1))


@native
def new_vector(builder: Builder, arena: Arena, size: int) -> Vector:
    return _struct(builder, _take(builder, arena, size), size)


@native
def new_integers(builder: Builder, arena: Arena, size: int) -> IntegerVector:
    return new_vector(builder, arena, size)


@native
def new_ints(builder: Builder, arena: Arena, size: int) -> Ints:
    vectors = builder.udiv(builder.add(size, I64(WIDTH - 1)), I64(WIDTH))
    return _struct(builder, _take(builder, arena, vectors), size)


@native
def new_floats(builder: Builder, arena: Arena, size: int) -> Floats:
    return new_ints(builder, arena, size)


@native
def new_int32s(builder: Builder, arena: Arena, size: int) -> Int32s:
    words = new_ints(builder, arena, builder.lshr(builder.add(size, I64(1)), I64(1)))
    return _struct(builder, builder.extract_value(words, 0), size)


@native
def new_matrix(builder: Builder, arena: Arena, size: int, width: int) -> Matrix:
    # Rows a multiple of 4 kB apart, or nearly, would compete for the same sets of the cache.
    round_width = builder.icmp_signed("==", builder.and_(width, I64(31)), I64(0))
    stride = builder.select(round_width, builder.add(width, I64(21)), width)
    return _struct(builder, _take(builder, arena, builder.mul(size, stride)), size, width, stride)


@native
def new_table(builder: Builder, arena: Arena, size: int, width: int) -> Table:
    cells = new_ints(builder, arena, builder.mul(size, width))
    return _struct(builder, builder.extract_value(cells, 0), size, width, width)


@native
def new_int_table(builder: Builder, arena: Arena, size: int, width: int) -> IntTable:
    return new_table(builder, arena, size, width)


@native
def no_ints(builder: Builder) -> Ints:
    return _struct(builder, I64(0), I64(0))


@native
def new_pairs(builder: Builder, arena: Arena, size: int) -> IntTable:
    return new_table(builder, arena, size, I64(2))


@native
def later_pairs(builder: Builder, pairs: IntTable, first: int) -> IntTable:
    address = _advance(builder, pairs, builder.mul(first, I64(2)), I64)
    return _struct(
        builder, address, builder.sub(builder.extract_value(pairs, 1), first), I64(2), I64(2)
    )


@native
def no_pairs(builder: Builder) -> IntTable:
    return _struct(builder, *[I64(0)] * 4)


@native
def new_triangle(builder: Builder, arena: Arena, size: int) -> Triangle:
    return _struct(builder, _take(builder, arena, _triangular_number(builder, size)), size)


@native
def overdrawn(builder: Builder, arena: Arena) -> bool:
    """An entry point cuts its views, then asks this before touching them.

    If it returns ARENA_TOO_SMALL the caller reads the need from the arena and calls again, so
    sizes are written once.
    """
    used = builder.load(builder.inttoptr(builder.extract_value(arena, 0), I64.as_pointer()))
    return builder.icmp_signed(">", builder.add(used, I64(WIDTH)), builder.extract_value(arena, 1))


@native
def part(builder: Builder, vector: Vector, start: int, stop: int) -> Vector:
    check_bounds(builder, builder.icmp_unsigned("<=", stop, builder.extract_value(vector, 1)))
    return _struct(builder, _advance(builder, vector, start), builder.sub(stop, start))


@native
def submatrix(builder: Builder, matrix: Matrix, start: int, stop: int, width: int) -> Matrix:
    """Rows `start` to `stop`, cut to `width`."""
    check_bounds(builder, builder.icmp_unsigned("<=", width, builder.extract_value(matrix, 2)))
    check_bounds(builder, builder.icmp_unsigned("<=", stop, builder.extract_value(matrix, 1)))
    stride = builder.extract_value(matrix, 3)
    address = _advance(builder, matrix, builder.mul(start, stride))
    return _struct(builder, address, builder.sub(stop, start), width, stride)


@native
def columns_of(builder: Builder, matrix: Matrix, start: int, stop: int) -> Matrix:
    return _cut(builder, matrix, start, stop, FLOAT_VECTOR)


@native
def table_columns(builder: Builder, table: Table, start: int, stop: int) -> Table:
    return _cut(builder, table, start, stop, I64)


@native
def table_rows(builder: Builder, table: Table, start: int, stop: int) -> Table:
    check_bounds(builder, builder.icmp_unsigned("<=", stop, builder.extract_value(table, 1)))
    width = builder.extract_value(table, 2)
    stride = builder.extract_value(table, 3)
    address = _advance(builder, table, builder.mul(start, stride), I64)
    return _struct(builder, address, builder.sub(stop, start), width, stride)


@native
def as_triangle(builder: Builder, vector: Vector, size: int) -> Triangle:
    needed = _triangular_number(builder, size)
    check_bounds(builder, builder.icmp_unsigned("<=", needed, builder.extract_value(vector, 1)))
    return _struct(builder, builder.extract_value(vector, 0), size)


@native
def as_row(builder: Builder, vector: Vector) -> Matrix:
    address, size = (builder.extract_value(vector, i) for i in range(2))
    return _struct(builder, address, I64(1), size, size)


@native
def as_floats(builder: Builder, vector: Vector) -> Floats:
    """The same memory, a lane at a time."""
    address, size = (builder.extract_value(vector, i) for i in range(2))
    return _struct(builder, address, builder.mul(size, I64(WIDTH)))


@native
def as_ints(builder: Builder, vector: Vector) -> Ints:
    """The bits of `as_floats`."""
    return as_floats(builder, vector)


@native
def lanes_as_ints(builder: Builder, vector: IntegerVector) -> Ints:
    return as_floats(builder, vector)


@native
def vector_at(builder: Builder, address: int, size: int) -> Vector:
    return _struct(builder, address, size)


@native
def floats_at(builder: Builder, address: int, size: int) -> Floats:
    return _struct(builder, address, size)


@native
def floats_from(builder: Builder, values: Floats, start: int, size: int) -> Floats:
    stop = builder.add(start, size)
    check_bounds(builder, builder.icmp_unsigned("<=", stop, builder.extract_value(values, 1)))
    return _struct(builder, _advance(builder, values, start, I64), size)


@native
def table_from(builder: Builder, values: Floats, start: int, size: int, width: int) -> Table:
    cells = floats_from(builder, values, start, builder.mul(size, width))
    return _struct(builder, builder.extract_value(cells, 0), size, width, width)


@native
def cells(builder: Builder, triangle: Triangle) -> Vector:
    address, size = (builder.extract_value(triangle, i) for i in range(2))
    return _struct(builder, address, _triangular_number(builder, size))


@inlined
def fill(vector: Vector, value: Lanes) -> None:
    for i in range(vector.size):
        vector[i] = value


@inlined
def copy(source: Vector, target: Vector) -> None:
    for i in range(source.size):
        target[i] = source[i]


@inlined
def dot(a: Vector, b: Vector, size: int) -> Lanes:
    total = splat(0.0)
    for i in range(size):
        total = fma(a[i], b[i], total)
    return total


@inlined
def add_multiple(factor: Lanes, source: Vector, target: Vector, size: int) -> None:
    for i in range(size):
        target[i] = fma(factor, source[i], target[i])


@inlined
def copy_where(chosen: Mask, source: Vector, target: Vector) -> None:
    for i in range(source.size):
        target[i] = where(chosen, source[i], target[i])


@inlined
def add_product(a: Vector, b: Vector, target: Vector) -> None:
    for i in range(target.size):
        target[i] = fma(a[i], b[i], target[i])


@inlined
def rescale(factor: Lanes, vector: Vector) -> None:
    for i in range(vector.size):
        vector[i] *= factor


@inlined
def subtract_product(a: Vector, b: Vector, target: Vector) -> None:
    for i in range(target.size):
        target[i] = fma(-a[i], b[i], target[i])


@inlined
def largest_size(vector: Vector) -> Lanes:
    largest = splat(0.0)
    for k in range(vector.size):
        largest = maximum(largest, abs(vector[k]))
    return largest


@inlined
def triangle_at(triangles: Vector, k: int, size: int) -> Triangle:
    """The k-th of several that lie end to end."""
    return as_triangle(part(triangles, k * (size * (size + 1) // 2), triangles.size), size)
