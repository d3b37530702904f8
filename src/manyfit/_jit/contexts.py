"""Numba's typing and lowering, cut down to what kernels use.

Its own contexts load all that Numba supports, and search it anew for each operator. That was a
third of a first call. Ours are separate objects, so a user's Numba code is not affected.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from numba import types
from numba.core import cpu, datamodel, typing
from numba.core.imputils import Registry
from numba.core.typing import mathdecl
from numba.core.typing.templates import AbstractTemplate, RegistryLoader, builtin_registry
from numba.extending import models, register_model

_own = Registry("manyfit")


class _Remembering(types.Function):
    """Resolves each combination of argument types once."""

    def get_call_type(self, context: Any, args: Any, kws: Any) -> Any:
        known = self.__dict__.setdefault("_known", {})
        if (key := tuple(args)) not in known:
            known[key] = super().get_call_type(context, args, kws)
        return known[key]


register_model(_Remembering)(models.OpaqueModel)


def _template(function: Callable, takes: tuple, resolve: Callable, lower: Callable) -> type:
    _own.lower(function, *takes)(lower)
    members = {"key": function, "generic": lambda self, args, _: resolve(*args)}
    return type("Builtin", (AbstractTemplate,), members)


def _extreme(function: Callable, beats: Callable) -> type:
    def resolve(*operands: types.Type) -> Any:
        kind = types.unliteral(target_context().typing_context.unify_types(*operands))
        return kind(*[kind] * len(operands))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        compare = context.get_function(beats, types.boolean(*signature.args[:2]))
        return functools.reduce(lambda a, b: builder.select(compare(builder, (b, a)), b, a), values)

    return _template(function, (types.VarArg(types.Number),), resolve, lower)


def _conversion(function: Callable, kind: types.Type) -> type:
    return _template(
        function,
        (types.Any,),
        lambda source: kind(types.unliteral(source)),
        lambda context, builder, given, values: context.cast(builder, *values, *given.args, kind),
    )


def _member() -> type:
    def resolve(kind: Any, index: Any) -> Any:
        fixed = isinstance(kind, types.BaseTuple) and isinstance(index, types.IntegerLiteral)
        return kind[index.literal_value](kind, index) if fixed else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind, index = signature.args
        return builder.extract_value(values[0], index.literal_value % len(kind))

    return _template(operator.getitem, (types.BaseTuple, types.IntegerLiteral), resolve, lower)


# Numba writes these as overloads, each of which it would compile and assemble on its own.
_BUILTINS = {
    min: _extreme(min, operator.lt),
    max: _extreme(max, operator.gt),
    int: _conversion(int, types.int64),
    float: _conversion(float, types.float64),
    operator.getitem: _member(),
}


class _WithoutOverloads(RegistryLoader):
    """Merely installing one would load all of Numba's own context."""

    def new_registrations(self, name: str) -> Iterator:
        for item in super().new_registrations(name):
            templates = getattr(item[1], "templates", ()) if name == "globals" else [item]
            if not any(hasattr(template, "_overload_func") for template in templates):
                yield item


class _Typing(typing.BaseContext):
    def init(self) -> None:
        self._registries[builtin_registry] = _WithoutOverloads(builtin_registry)

    def load_additional_registries(self) -> None:
        self.install_registry(mathdecl.registry)

    def resolve_value_type(self, value: Any) -> Any:
        return self._function(value) if callable(value) else super().resolve_value_type(value)

    def resolve_function_type(self, function: Any, args: Any, kws: Any) -> Any:
        if function in (operator.getitem, operator.setitem):
            function = self._function(function)
        return super().resolve_function_type(function, args, kws)

    @functools.cache  # noqa: B019
    def _function(self, value: Any) -> Any:
        if value in (min, max, int, float):
            return _Remembering(_BUILTINS[value])
        kind = super().resolve_value_type(value)
        if type(kind) is not types.Function:
            return kind
        return _Remembering([*filter(None, [_BUILTINS.get(value)]), *kind.templates])


class _Whole:
    """Passes an argument as one value. Numba would take a tuple apart at every call."""

    def __init__(self, model: Any) -> None:
        self.get_argument_type = model.get_value_type
        self.as_argument = self.from_argument = lambda builder, value: value

    @classmethod
    def lookup(cls, kind: types.Type) -> Any:
        model = datamodel.default_manager[kind]
        return cls(model) if isinstance(model, models.CompositeModel) else model


class _Target(cpu.CPUContext):
    def load_additional_registries(self) -> None:
        from numba.cpython import builtins, iterators, mathimpl, numbers, rangeobj, tupleobj  # noqa: F401

        self.install_registry(mathimpl.registry)
        self.install_registry(_own)

    def post_lowering(self, module: Any, library: Any) -> None:
        """Numba would link its runtime for references."""

    def get_arg_packer(self, arguments: Any) -> Any:
        return datamodel.ArgPacker(_Whole, arguments)


@functools.cache
def target_context() -> Any:
    return _Target(_Typing())
