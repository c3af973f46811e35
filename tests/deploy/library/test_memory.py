"""A state's header, the macros for sizes, and the 16-bit helpers."""

import ctypes
import itertools
from ctypes import byref

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.deploy import tools
from tests.deploy.library import loaded
from tests.deploy.library.conftest import CASES, NADAM, NARROW
from tests.deploy.library.loaded import BAD_STATE, OK, Library, Model
from tests.deploy.programs import every_rule_and_format

HEADER = 64
STRICT = ["-std=c99", "-Wall", "-Wextra", "-Wconversion", "-pedantic", "-Werror"]


@pytest.mark.parametrize("case", [NADAM, NARROW], ids=["scalars", "blocks"])
def test_every_function_refuses_a_header_with_any_bit_flipped(library, case):
    model, step = Model(library, case, [(3, 299)]), ctypes.c_int64(1)
    model.step(model.gradients())
    saved, state, room = model.save(), model.memory, np.zeros(1 << 14, np.uint8)
    arrays = model.weights[0], model.grads[0], 3, 299, state, byref(step), byref(model.hyper), None
    for bit in range(8 * HEADER):
        state[bit // 8] ^= 1 << bit % 8
        assert library.array(case, state, "exp_avg") is None
        assert library.call(case, "", *arrays) == model.step() == BAD_STATE
        assert model.call("save", room, room.size, 0) == model.load(saved) == BAD_STATE
        assert model.call("checkpoint_bytes") == model.call("workspace_bytes") == loaded.SIZE_MAX
        state[bit // 8] ^= 1 << bit % 8
    assert model.save() == saved and library.call(case, "", *arrays) == OK


def check_macros(library, cases):
    shapes = [(0, 0), (1, 1), (3, 299), (64, 256), (100_000, 1), (40, 8193), (9, 16385)]
    lines = []
    for n, (case, (rows, width)) in enumerate(itertools.product(cases, shapes)):
        name, shape = f"tvmopt_{case.kernel.spec.name}", f"{rows} + 0, {width} + 0"
        listed = shape + ", 70 + 7" * (case.mode == "rows")
        lines.append(f"""
            enum {{ S{n} = {name.upper()}_STATE_BYTES({shape}),
                    W{n} = {name.upper()}_WORKSPACE_BYTES({listed}),
                    L{n} = {name.upper()}_LIST_BYTES({listed}) }};
            tensor.rows = {rows}, tensor.width = {width};
            printf("%d %zu %d %zu %d %zu\\n", S{n}, {name}_state_bytes({shape}),
                   W{n}, {name}_workspace_bytes({listed}), L{n}, {name}_list_bytes(&list));""")
    (library.folder / "sizes.c").write_text(
        '#include <stdio.h>\n#include "cases.h"\nstatic tvmopt_tensor tensor = {.count = 77};\n'
        f"static tvmopt_list list = {{.tensors = &tensor, .count = 1}};\n"
        f"int main(void) {{{''.join(lines)}}}\n"
    )
    tools.run("cc", *STRICT, "sizes.c", "libcases.a", "-lm", "-o", "sizes", cwd=library.folder)
    sizes = np.array(tools.run(library.folder / "sizes").split(), int).reshape(len(lines), 3, 2)
    macro, function = sizes[..., 0], sizes[..., 1]
    np.testing.assert_array_equal(macro[:, 0], function[:, 0])
    assert (macro % 8 == 0).all() and (function <= macro).all() and (macro <= 3 * function + 64).all()
    assert (macro[:, 2] <= 1.1 * function[:, 2] + 1500).all()


def test_the_macros_are_constants_and_enough(library):
    check_macros(library, CASES)


@pytest.mark.slow
def test_the_macros_of_every_rule(tmp_path):
    cases = every_rule_and_format()
    check_macros(Library(cases, tmp_path), cases)


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
def test_the_16_bit_helpers_convert_as_numpy_does(library, dtype, tmp_path):
    name = np.dtype(dtype).name
    (tmp_path / "halves.c").write_text(f"""#include "cases.h"
        void to(const float *x, uint16_t *y, int n) {{ while (n--) y[n] = tvmopt_to_{name}(x[n]); }}
        void from(const uint16_t *x, float *y, int n) {{ while (n--) y[n] = tvmopt_from_{name}(x[n]); }}""")
    tools.run(
        "cc", *STRICT, f"-I{library.folder}", "-shared", "-fPIC", "halves.c", "-o", "halves.so", cwd=tmp_path
    )
    # Either format's ties are multiples of 2^12. These are all of those, and their neighbours.
    wide = (np.arange(1 << 20, dtype=np.uint32)[:, None] << 12) + np.array([0, 1, 0xFFF], np.uint32)
    narrow = np.arange(1 << 16, dtype=np.uint16)
    for function, given, result in (
        ("to", wide.view(np.float32), dtype),
        ("from", narrow.view(dtype), np.float32),
    ):
        found = np.zeros(given.shape, result)
        pointers = (ctypes.c_void_p(x.ctypes.data) for x in (given, found))
        ctypes.CDLL(str(tmp_path / "halves.so"))[function](*pointers, given.size)
        with np.errstate(all="ignore"):
            expected = given.astype(result)
            numbers = ~np.isnan(expected)
            assert np.isnan(found[~numbers]).all()
        assert found[numbers].tobytes() == expected[numbers].tobytes()
