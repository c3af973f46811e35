"""Large rules compile in proportion to their size, and those past a limit are refused at once."""

import numpy as np
import pytest

from tests.harness import WITHOUT_TORCH, python
from tests.rules.probing import amount
from tvmopt.compiler.front.tracing import trace
from tvmopt.rules import rule, where


def test_conditions_that_reuse_each_other():
    """As a tree, the last condition has 2^60 leaves."""

    def chained(g, where):
        c = g > 0
        for i in range(1, 61):
            c = (c & (g < i)) | (~c & (g >= i))
        return where(c, 1, 2)

    g = np.arange(70.0)
    found = amount(rule(name="chained")(lambda w, g, s, h: chained(g, where)), g)
    np.testing.assert_array_equal(found, chained(g, np.where))


def test_a_chain_deeper_than_python_s_stack():
    @rule()
    def deep(w, g, s, h):
        for _ in range(1200):
            g = g + 1
        return g

    assert amount(deep, 5) == 1205


def test_deep_chains_of_tvm_calls_and_of_negations_are_traced():
    from tvm import te

    @rule()
    def deep(w, g, s, h):
        c = w > 0
        for _ in range(2000):
            g, c = te.tanh(g), ~c
        return where(c, g, 0)

    ops = [node.op for node in trace(deep, set()).nodes]
    assert (ops.count("tanh"), ops.count("not")) == (2000, 0)


@pytest.mark.slow
def test_the_longest_tuple():
    last = rule(name="last", hypers={"table": tuple(range(4096))})(lambda w, g, s, h: h.table[-1])
    assert amount(last) == 4095


PAST_THE_LIMITS = """
import itertools, resource, numpy as np, tvmopt
from tvmopt.rules import *

used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (300 << 20),) * 2)
many = [f"x{i}" for i in range(100_000)]
for function, declared in [
    (None, {"hypers": {"table": (1.0,) * 20_000}}),
    (None, {"hypers": {"table": Hyper([1.0] * 10**7)}}),
    (None, {"hypers": dict.fromkeys(many[:60], (1.0,) * 100)}),
    (None, {"hypers": dict.fromkeys(many, 1.0)}),
    (None, {"hypers": {"x": 1.0, "on": Switch(needs=["x"] * 10**6)}}),
    (None, {"states": dict.fromkeys(many, State())}),
    (None, {"states": lambda on: dict.fromkeys(many, Scalar())}),
    (None, {"states": {"x" * 10**7: State()}}),
    (None, {"aliases": many}),
    (None, {"aliases": "x" * 10**7}),
    (lambda w, g, s, h: sum(itertools.repeat(g)), {}),
    (lambda w, g, s, h: [g * i for i in itertools.count()], {}),
    (lambda w, g, s, h: sum(tensor_sum(g + i) + row_mean(g + i) for i in range(129)), {}),
]:
    try:
        tvmopt.create(rule(name="big", **declared)(function or (lambda w, g, s, h: g)), [np.ones(1)])
    except tvmopt.RuleError as error:
        print(error)
assert "tvm" not in sys.modules
"""


def test_past_a_limit_nothing_is_compiled_and_little_memory_is_used():
    messages = python("-c", WITHOUT_TORCH + PAST_THE_LIMITS).splitlines()
    limits = ["4,096"] * 3 + ["64"] * 7 + ["20,000"] * 2 + ["256"]
    for message, limit in zip(messages, limits, strict=True):
        assert len(message) < 250 and (f"limit of {limit}" in message or f"at most {limit}" in message), (
            message
        )
