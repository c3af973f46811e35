"""Ways to compile a definition, and its steps checked against float64."""

import copy

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx
from tvm.s_tir import dlight

import tvmopt.te
from tests.harness import assert_within, normal, spacing
from tests.reference import Reference, float64


def loop_nests(schedule):
    """The first block of each nest."""
    blocks = schedule.get_child_blocks(schedule.get_sblock("root"))
    looped = [(block, loops) for block in blocks if (loops := schedule.get_loops(block))]
    return list({schedule.get(loops[0]): (block, loops) for block, loops in reversed(looped)}.values())


def by_hand(func):
    schedule = s_tir.Schedule(func)
    for block, loops in loop_nests(schedule):
        if schedule.get(block).init is None and schedule.get(loops[-1]).extent.value > 1:
            schedule.vectorize(schedule.split(schedule.fuse(*loops), [None, 8])[1])
        elif schedule.get(block).init is not None:
            schedule.unroll(schedule.split(loops[-1], [None, 4])[1])
    return schedule.mod


def under_dlight(func, target):
    gpu = dlight.gpu
    rules = gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback()
    with target:
        return dlight.ApplyDefaultSchedule(*rules)(tvm.IRModule({"main": func}))


def without_threads(mod):
    """A GPU schedule for the CPU, which is sound where threads share nothing."""

    def serial(loop):
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    return mod["main"].with_body(tvm_ffi.structural_map(mod["main"].body, (tirx.For, serial)))


def compiled(mod):
    """A function from the inputs to the results, as NumPy arrays."""
    function = tvm.compile(mod, "llvm").jit()["main"]

    def call(weight, grad, *others):
        results = [tvm.runtime.tensor(np.full_like(x, 77)) for x in (weight, *others[:-2])]
        function(*map(tvm.runtime.tensor, (weight, grad, *others)), *results)
        return [result.numpy() for result in results]

    return call


def fused_in_relax(rule, inputs, switches, names):
    """The gradient is the sum of its two halves. Gives the fused module and a function like `compiled`'s."""

    def update(weight, grad, *others):
        states = dict(zip(names, others[:-2], strict=True))
        new_weight, new = tvmopt.te.compute(rule, weight, grad, states, *others[-2:], **switches)
        return [new_weight, *new.values()]

    builder = relax.BlockBuilder()
    params = [relax.Var(f"x{i}", relax.TensorType(x.shape, x.dtype.name)) for i, x in enumerate(inputs)]
    with builder.function("main", params):
        with builder.dataflow():
            grad = builder.emit(relax.op.add(params[1], params[1]))
            results = builder.emit_output(builder.call_te(update, params[0], grad, *params[2:]))
        builder.emit_func_output(results)
    passes = relax.transform
    steps = [passes.LegalizeOps(), passes.AnnotateTIROpPattern(), passes.FuseOps(), passes.FuseTIR()]
    mod = tvm.transform.Sequential([*steps, passes.DeadCodeElimination()])(builder.get())
    machine = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())

    def call(weight, grad, *others):
        results = machine["main"](*map(tvm.runtime.tensor, (weight, grad / 2, *others)))
        return [result.numpy() for result in (results if names else [results])]

    return mod, call


def predicted(reference, grad, nudged=None):
    reference = copy.deepcopy(reference)
    inputs = {"weight": reference.weight, "gradient": float64(grad), **reference.state}
    if nudged:
        inputs[nudged] *= 1 + 1e-6
    reference.step(inputs["gradient"])
    return reference, {"weight": reference.weight, **reference.state}


def check_steps(call, rule, options, shape, dtype=np.float32, state="float32", steps=7):
    """Each step is within 1e-6 of the terms that it adds, as in the harness, and then rounded to nearest."""
    rng = np.random.default_rng(0)
    weight, hyper = normal(rng, shape, dtype), tvmopt.te.hyper(rule, **options)
    states = tvmopt.te.initial_states(rule, shape, dtype, state=state, **options)
    reference = Reference(rule, weight, **options)
    for name, initial in reference.state.items():
        assert_within(states[name], initial, spacing(initial, states[name].dtype), f"the initial {name}")
    for step in range(1, steps + 1):
        grad = normal(rng, shape, dtype)
        reference.weight, reference.state = float64(weight), {x: float64(states[x]) for x in reference.state}
        nudges = [predicted(reference, grad, name)[1] for name in ["weight", "gradient", *reference.state]]
        before, (reference, expected) = float64(weight), predicted(reference, grad)
        weight, *new = call(weight, grad, *states.values(), hyper, np.array([step], np.float64))
        states = dict(zip(states, new, strict=True))
        for name, values in expected.items():
            found = weight if name == "weight" else states[name]
            bound = 1e-6 * np.abs(values) + sum(np.abs(nudge[name] - values) for nudge in nudges)
            if name == "weight":  # where steps scale with the weight, a nudge hides this term
                bound += 1e-6 * np.abs(before)
            bound += spacing(values, found.dtype) / 2 * (found.itemsize == 2)
            assert_within(found, np.asarray(values), bound, f"{rule} {name} at step {step}")
