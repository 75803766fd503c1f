"""Compiling a kernel so that it holds all the code that it runs.

Numba links a copy of each function that a kernel calls into the kernel, and optimises it again there. But the copy's
symbol is weak, so what runs is the first of that name in the process: the function's own if it has just been compiled,
and else the copy in whichever kernel came first. They round differently, so a result would depend on the cache.
"""

import gc
from collections.abc import Callable
from typing import Any

from llvmlite import binding
from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _KernelLibrary(JITCodeLibrary):
    """Keeps the copies that were linked into it to itself."""

    def _optimize_final_module(self) -> None:
        super()._optimize_final_module()
        for function in self._final_module.functions:
            if function.linkage == binding.Linkage.linkonce_odr:
                function.linkage = binding.Linkage.internal


class _PartLibrary(JITCodeLibrary):
    """Is only linked into others, and so needs no machine code of its own."""

    def _finalize_final_module(self) -> None:
        self._finalized = True
        whole = self._get_module_for_linking()
        # Numba stores the address of a function's environment in one of these.
        variables = [str(item) for item in whole.global_variables if item.linkage == binding.Linkage.common]
        self._final_module = binding.parse_assembly("\n".join(variables))
        self._final_module.triple = whole.triple
        super()._finalize_final_module()


class KernelCompiler(Compiler):
    """The `pipeline_class` of a function that Python calls."""

    library: type = _KernelLibrary

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        self.state.library = self.library(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        was_collecting = gc.isenabled()
        gc.disable()  # searching the compiler's many objects for garbage takes a seventh of its time
        try:
            return super().compile_extra(function)
        finally:
            if was_collecting:
                gc.enable()


class PartCompiler(KernelCompiler):
    """The `pipeline_class` of a function that only compiled code calls."""

    library = _PartLibrary


def for_any_constant(dispatcher: Any) -> Any:
    """Have a function compiled once, and not anew for each constant that a caller gives it."""
    template_for = dispatcher.get_call_template
    dispatcher.get_call_template = lambda given, named: template_for(tuple(map(types.unliteral, given)), named)
    return dispatcher
