"""Has TVM's code generators write the CUDA source of kernels, and the C that groups their rows."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import tirx

from ...runtime.process.locks import new_lock
from ...schedules.cuda import Knobs
from ..cpu.grouping import group
from ..front.kernel import Kernel
from ..ir.emit import Array, Code, Lowering
from .kernels import functions

_environment = new_lock()


def _generated(functions: Mapping[str, Any], config: Mapping[str, Any]) -> Any:
    """As on the CPU, the code skips TVM's standard pipeline and its simplifier."""
    named = {name: function.with_attr("global_symbol", name) for name, function in functions.items()}
    generate = tvm.get_global_func(f"target.build.{config['kind']}")
    return generate(tvm.IRModule(named), tvm.target.Target(dict(config)))


def device_source(kernels: Sequence[tuple[Kernel, Knobs]], config: Mapping[str, Any]) -> str:
    """CUDA C++ with the functions `<kernel>_<part>`."""
    named = {
        f"{kernel.spec.name}_{part}": function
        for kernel, knobs in kernels
        for part, function in functions(kernel, knobs).items()
    }
    # Where there is a driver, TVM would otherwise compile the source too, with NVRTC, which may be absent.
    variable = "TVM_COMPILE_FORCE_FALLBACK"
    with _environment:
        before, os.environ[variable] = os.environ.get(variable), "1"
        try:
            return _generated(named, config).inspect_source("cuda")
        finally:
            del os.environ[variable]
            os.environ.update({} if before is None else {variable: before})


class _PlainC(Code):
    def local(self, dtype: str, size: int) -> Array:
        """TVM's C generator refuses the "local" scope, and puts "global" allocations on the stack."""
        buffer = tirx.decl_buffer((size,), dtype, "local")
        self._locals.append(tirx.AllocBuffer(buffer))
        return Array(self, buffer, dtype)


def grouping_source() -> str:
    """C that defines `tvmopt_group`, without TVM's own headers, which a board may lack."""
    group(code := _PlainC(Lowering(unsigned_wraps=True)))
    source = _generated({"tvmopt_group": code.function()}, {"kind": "c"}).inspect_source()
    return source[source.rindex("void tvmopt_group(") :]
