"""Runs Numba's compiler for the kernels, and keeps its output on disk.

Numba optimises and assembles every helper, then again inside each of its callers. Here a helper
stays plain LLVM code until an entry point links it, which halves the wait for a first call.
"""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
from numba import config
from numba.core import compiler, cpu
from numba.core.caching import FunctionCache, NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target

BOUNDSCHECK = bool(config.BOUNDSCHECK)


class _HelperLibrary(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _EntryLibrary(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        # The loops are already vectorised, and most run a few times: unrolling only slows them.
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        passes = llvm.create_pass_builder(self.codegen._tm, options)
        passes.getModulePassManager().run(self._final_module, passes)


def _compile(function: Callable, signature: Any, library_class: type, **options: bool) -> Any:
    flags = compiler.Flags()
    flags.error_model = "numpy"
    flags.fastmath = cpu.FastMathOptions(False)  # it would delete NaN checks and compensated sums
    flags.nrt = False  # kernels hold no references
    flags.no_cfunc_wrapper = flags.no_rewrites = True
    for name, value in options.items():
        setattr(flags, name, value)
    target = cpu_target.target_context
    library = library_class(target.codegen(), function.__qualname__)
    if library_class is _EntryLibrary:
        library.enable_object_caching()
    return compiler.compile_extra(
        cpu_target.typing_context,
        target,
        function,
        signature.args,
        signature.return_type,
        flags,
        locals={},
        library=library,
    )


@functools.cache
def compile_helper(function: Callable, signature: Any, inline: bool) -> Any:
    options = {"no_compile": True, "no_cpython_wrapper": True, "forceinline": inline}
    return _compile(function, signature, _HelperLibrary, **options)


@functools.cache
def processor() -> tuple[str, str, str]:
    """The target's triple, name and features."""
    return cpu_target.target_context.codegen().magic_tuple()


@functools.cache
def _build_hash() -> str:
    digest = hashlib.sha256(repr((processor(), BOUNDSCHECK)).encode())
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def compile_entry(function: Callable, signature: Any) -> Any:
    """A damaged or unwritable cache costs a compilation, never the call."""
    # Numba's own key misses helpers in other files. With the build in its name, each index holds
    # one entry, so processes that write at once cannot mix theirs up.
    function.__qualname__ = f"{function.__name__}_{_build_hash()}"
    cache = NullCache()
    with contextlib.suppress(RuntimeError):
        cache = FunctionCache(function)
    try:
        result = cache.load_overload(signature, cpu_target.target_context)
    except Exception:
        result = None
        with contextlib.suppress(OSError):
            cache.flush()
    if result is None:
        result = _compile(function, signature, _EntryLibrary, release_gil=True)
        with contextlib.suppress(Exception):
            cache.save_overload(signature, result)
    return result
