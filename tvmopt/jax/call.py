"""The JAX primitive that calls a module's mixed list entry, and what it refuses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax_tvm_ffi
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..builder.cache import entries_for
from ..rules import Rule
from ..runtime.abi.spec import MIXED_LIST, Layout, Spec
from ..runtime.errors import DeviceError, InvalidValueError
from ..runtime.process.locks import new_lock

_SCALARS = ("seed", "threads", "max_grad_norm", "skip_nonfinite")
_registered: set[str] = set()
_registering = new_lock()


@dataclass(frozen=True)
class Call:
    target: str
    written: tuple[int, ...]  # the operands that become the results
    scalars: tuple[int | float, ...]


def load(rule: Rule, specs: Sequence[Spec]) -> tuple[str, list[Layout]]:
    """The name under which XLA knows the entry for these kernels, and their layouts."""
    name, module = entries_for(rule, specs)
    target = f"tvmopt_{name}"
    with _registering:
        if target not in _registered:
            arguments = ["args", *(f"attrs.{name}" for name in _SCALARS)]
            jax_tvm_ffi.register_ffi_target(target, module.library[MIXED_LIST], arguments, platform="cpu")
            _registered.add(target)
    return target, [module.layouts[spec] for spec in specs]


def run(call: Call, operands: Sequence[Any]) -> list[jax.Array]:
    """XLA writes in place where it may, and into a copy otherwise."""
    return _step.bind(*operands, call=call)


def _eagerly(*operands: Any, call: Call) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(call, operands)


def _lower(context: Any, *operands: Any, call: Call) -> Any:
    """XLA would gather sharded arrays onto every device in silence, and norms under shard_map be partial."""
    module = context.module_context
    for platform in set(module.platforms) - {"cpu"}:
        raise DeviceError(f"tvmopt.jax runs on the CPU device only, not on {platform}")
    mesh = getattr(module.axis_context, "mesh", None)
    devices = module.axis_context.num_devices if mesh is None else mesh.size
    if devices > 1:
        raise DeviceError(
            f"tvmopt.jax does not support sharding, and this computation spans {devices} devices"
        )
    aliases = {operand: result for result, operand in enumerate(call.written)}
    scalars = {name: np.array(value)[()] for name, value in zip(_SCALARS, call.scalars, strict=True)}
    return jax.ffi.ffi_lowering(call.target, operand_output_aliases=aliases)(context, *operands, **scalars)


def _batched(*_: Any, call: Call) -> NoReturn:
    raise InvalidValueError("tvmopt.jax does not support vmap over a step; use jax.lax.map")


def _differentiated(*_: Any, call: Call) -> NoReturn:
    raise InvalidValueError("tvmopt.jax does not support differentiation (grad, jvp) through a step")


_compiled = jax.jit(run, static_argnums=0)
_step = Primitive("tvmopt_step")
_step.multiple_results = True
_step.def_impl(_eagerly)
_step.def_abstract_eval(lambda *types, call: [types[x].update(weak_type=False) for x in call.written])
mlir.register_lowering(_step, _lower)
batching.primitive_batchers[_step] = _batched
ad.primitive_jvps[_step] = _differentiated
