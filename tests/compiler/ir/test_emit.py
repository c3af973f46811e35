"""The TVM behaviour that emit.py and tracing.py work around."""

import ctypes
import random

import numpy as np
import pytest
import tvm
from tvm import te

import tvmopt
from tvmopt.compiler import targets
from tvmopt.compiler.formats import noise
from tvmopt.compiler.front.tracing import trace
from tvmopt.compiler.ir.emit import Code, Lowering
from tvmopt.compiler.targets.toolchain import Toolchain
from tvmopt.rules import Rule, maximum, registry, rule, where


def run(code, folder, *arguments):
    machine = tvm.target.Target(targets.host().config)
    function = code.function().with_attr({"global_symbol": "probe", "target": machine})
    module = tvm.get_global_func("target.build.llvm")(tvm.IRModule({"probe": function}), machine)
    module.write_to_file(str(folder / "probe.o"))
    Toolchain.find(targets.host()).run("-shared", folder / "probe.o", "-o", folder / "probe.so")
    ctypes.CDLL(str(folder / "probe.so")).probe(*map(ctypes.c_int64, arguments))


def splitmix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


@pytest.mark.parametrize("lanes", [1, 16])
def test_unsigned_arithmetic_wraps(lanes, tmp_path):
    code = Code(Lowering())
    address, key, index = code.parameters("address", "key", "index")
    code.memory(address, "uint32").store(
        0, noise.counters(noise.next_key(key), index, 2 * lanes) * 0x85EBCA6B
    )
    found, start, seed = np.zeros(lanes, np.uint32), 2**31 - 3, 2**63 - 5
    run(code, tmp_path, found.ctypes.data, seed, start)
    mixed = splitmix((seed + 0x9E3779B97F4A7C15) % 2**64)
    counters = [((start + lane) * 0x9E3779B9 + mixed) % 2**32 for lane in range(lanes)]
    assert found.tolist() == [x * 0x85EBCA6B % 2**32 for x in counters]


def amounts(function, weight, gradient) -> np.ndarray:
    made: Rule = rule(name="probe")(function)
    out = np.empty(37, np.float32)
    tvmopt.create(made, [np.full(37, weight, np.float32)]).step(
        [np.full(37, gradient, np.float32)], out=[out]
    )
    return out


def test_floating_point_is_not_simplified():
    assert (amounts(lambda w, g, s, h: (g + w) - w, 1e30, 1.0) == 0).all()
    assert np.isnan(amounts(lambda w, g, s, h: w - w, np.inf, 1.0)).all()
    assert (amounts(lambda w, g, s, h: where(g != g, 5, 7), 0.0, np.nan) == 5).all()


def test_maximum_keeps_a_nan_on_either_side():
    assert np.isnan(amounts(lambda w, g, s, h: maximum(w, g), np.nan, 1.0)).all()
    assert np.isnan(amounts(lambda w, g, s, h: te.max(w, g), 1.0, np.nan)).all()


def test_a_long_chain_of_selects_compiles():
    def chained(w, g, s, h):
        for _ in range(40):
            g = where(g > w, g - 1, g)
        return g

    assert (amounts(chained, 0.0, 50.0) == 10).all()


def test_tracing_leaves_tvm_as_found():
    amounts(lambda w, g, s, h: abs(g) ** 3, 0.0, 2.0)
    x = te.var("x", "float32")
    assert bool(x == x)
    with pytest.raises(TypeError):
        abs(x)


def test_an_expression_is_never_taken_for_a_freed_variable():
    """The absent momentum's variable is dropped. In a heap with holes, a constant may get its address."""
    signum, chance, kept, digests = registry.find("mxnet.signum"), random.Random(0), [], set()
    for _ in range(500):
        kept += [te.var("holes", "float64") for _ in range(chance.randrange(200))][::2]
        if chance.random() < 0.2:
            kept = chance.sample(kept, len(kept) // 2)
        kept += [te.var("filling", "float64") for _ in range(chance.randrange(20))]
        digests.add(trace(signum, set()).digest)
    assert len(digests) == 1
