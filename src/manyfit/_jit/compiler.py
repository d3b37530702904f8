"""Runs Numba's compiler for the kernels.

Numba optimises and assembles every helper, then again inside each of its callers. Here a helper
stays plain LLVM code until an entry point links it, which halves the wait for a first call.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
from numba import config
from numba.core import compiler, cpu
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target

from .cache import from_disk, source_hash
from .target import processor, target_machine

BOUNDSCHECK = bool(config.BOUNDSCHECK)


class _HelperLibrary(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _EntryLibrary(JITCodeLibrary):
    _compiled_object: bytes | None

    def _optimize_final_module(self) -> None:
        # The loops are already vectorised, and most run a few times: unrolling only slows them.
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        passes = llvm.create_pass_builder(target_machine(), options)
        passes.getModulePassManager().run(self._final_module, passes)

    def _finalize_specific(self) -> None:
        if self._compiled_object is not None:  # it came from the cache
            return super()._finalize_specific()
        # The engine would assemble for this very processor, so it is handed the finished code.
        code = self._compiled_object = target_machine().emit_object(self._final_module)
        super()._finalize_specific()
        self._compiled_object = code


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


def compile_entry(function: Callable, signature: Any) -> Any:
    digest = source_hash(Path(function.__code__.co_filename), (processor(), BOUNDSCHECK))
    function.__qualname__ = name = f"{function.__name__}_{digest}"
    cpu_target.target_context.refresh()
    return from_disk(
        name,
        lambda: _compile(function, signature, _EntryLibrary, release_gil=True),
        lambda result: result._reduce(),
        lambda saved: compiler.CompileResult._rebuild(cpu_target.target_context, *saved),
    )
