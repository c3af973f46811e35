"""The single-tensor entries, called with TVM alone."""

import json

import numpy as np
import pytest
import tvm
import tvm_ffi

import tvmopt
from tests.deploy.programs import Case
from tests.reference import CASES
from tvmopt.compiler import targets
from tvmopt.compiler.cpu import entries
from tvmopt.compiler.cpu.module import build_module
from tvmopt.runtime.arrays.views import numpy_dtype
from tvmopt.runtime.state import codecs
from tvmopt.schedules import cpu

KERNELS = {
    "dense": Case("nadam", CASES["nadam"][0]),
    "out": Case("mxnet.adamw", CASES["mxnet.adamw"][0], mode="out"),
    "rows": Case("sgd", CASES["sgd"][0], mode="rows", duplicates="sequential"),
    "by row": Case("rowwise_adagrad", CASES["rowwise_adagrad"][0]),
    "sums": Case("lamb", CASES["lamb"][0], shape=(200, 299)),
    "narrow": Case("adamw", CASES["adamw"][1], "bfloat16", "split", "8bit", steps=1),
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    host, path = targets.host(), tmp_path_factory.mktemp("entries") / "module.so"
    path.write_bytes(
        build_module([(x.kernel, cpu.default(host.lanes)) for x in KERNELS.values()], host, True)
    )
    return tvm_ffi.load_module(str(path))


def arguments(case):
    """Made from nothing but what the manifest says of the entry."""
    entry, (rows, width) = entries.convention(case.kernel), case.shape
    flat = len(entry["tensors"][0]["shape"]) == 1
    sizes = {"rows": rows, "width": rows * width if flat else width, "count": len(case.inputs[2])}
    sizes["blocks"] = -(-sizes["width"] // 256)
    made = {
        x["name"]: np.zeros([sizes.get(size, size) for size in x["shape"]], numpy_dtype(x["dtype"]))
        for x in entry["tensors"]
    }
    hyper = entry["hyper"] | {name: x for name, x in case.options.items() if name in entry["hyper"]}
    hyper |= {f"betas[{i}]": beta for i, beta in enumerate(case.options.get("betas", ()))}
    made["weight"].flat, made["grad"].flat = case.start.flat, case.inputs[1][0].flat
    made["hyper"][:], made["clock"][:] = list(hyper.values()), entry["clock"]
    rest = {"indices": case.inputs[2].copy(), "sequential": True} if case.mode == "rows" else {}
    return made | {"seed": 0, "threads": 2} | rest


def call(library, case, given):
    def tensor(x):
        if getattr(x, "dtype", None) != numpy_dtype("bfloat16"):
            return x
        import torch  # NumPy can't export bfloat16

        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)

    return library[case.kernel.spec.name](*map(tensor, given.values()))


@pytest.mark.parametrize("case", KERNELS.values(), ids=KERNELS)
def test_entries_match_float64(library, case):
    given, grads = arguments(case), case.inputs[1].copy()
    for grad in grads:
        given["grad"].flat = grad.flat
        assert call(library, case, given) is True
        grad.flat = given.get("out", given["grad"]).flat
    assert given["clock"][0] == case.steps
    whole = {name: x for name, x in given.items() if np.size(x) == case.start.size}
    case.result = given | {name: x.reshape(case.shape) for name, x in whole.items()} | {"grads": grads}
    case.check()
    assert case.state != "8bit" or given["exp_avg_scale"].shape == codecs.scale_shape(case.shape, False)


def changed(array, place, value):
    array[place] = value
    return array


@pytest.mark.parametrize(
    ("kind", "name", "spoil", "error", "words"),
    [
        ("dense", "grad", lambda x: x["grad"][:-1], ValueError, "grad.shape"),
        ("dense", "grad", lambda x: x["grad"].astype(np.float64), TypeError, "grad.dtype"),
        ("dense", "grad", lambda x: np.repeat(x["grad"], 2)[::2], ValueError, "grad.strides"),
        ("dense", "grad", lambda x: x["weight"], ValueError, "overlaps"),
        ("dense", "exp_avg", lambda x: x["exp_avg_sq"], ValueError, "overlaps"),
        ("dense", "clock", lambda x: x["clock"][:2], ValueError, "clock.shape"),
        ("dense", "clock", lambda x: changed(x["clock"], 0, -1), ValueError, "step count"),
        ("dense", "hyper", lambda x: x["hyper"][1:], ValueError, "hyper.shape"),
        ("dense", "hyper", lambda x: changed(x["hyper"], 2, 1), ValueError, r"betas\[1\] as .* < 1"),
        ("dense", "threads", lambda x: 2**32 + 1, ValueError, "thread count"),
        ("dense", "surplus", lambda x: 0, TypeError, "arguments"),
        ("narrow", "exp_avg_scale", lambda x: x["exp_avg_scale"][1:], ValueError, "exp_avg_scale.shape"),
        ("by row", "sum", lambda x: x["sum"][1:], ValueError, "sum.shape"),
        ("rows", "indices", lambda x: x["indices"][1:], ValueError, "indices.shape"),
        ("rows", "indices", lambda x: changed(x["indices"], 4, 19), IndexError, "row 19 at position 4"),
    ],
)
def test_bad_arguments_change_nothing(library, kind, name, spoil, error, words):
    given = arguments(KERNELS[kind])
    given[name] = spoil(given)
    before = [np.asarray(x).tobytes() for x in given.values()]
    with pytest.raises(error, match=words):
        call(library, KERNELS[kind], given)
    assert before == [np.asarray(x).tobytes() for x in given.values()]


def test_a_skipped_step_returns_false(library):
    given = arguments(Case("mxnet.adamw", {"rescale_grad": 0.0}, mode="out"))
    assert call(library, KERNELS["out"], given) is False
    assert not given["clock"].any() and not given["mean"].any()


def test_a_built_bundle_loads_into_tvms_runtime(shipped):
    [module] = json.loads((shipped / "manifest.json").read_text())["modules"]
    entry = next(kernel["entry"] for kernel in module["kernels"] if kernel["name"] == "adamw_f32")
    weight, grad, zeros = np.ones(37, np.float32), np.arange(37, dtype=np.float32), np.zeros(37, np.float32)
    arrays = [weight, grad, zeros, zeros, np.array(entry["clock"]), np.array(list(entry["hyper"].values()))]
    tensors = [tvm.runtime.tensor(array) for array in arrays]
    assert tvm.runtime.load_module(str(shipped / module["file"]["name"]))["adamw_f32"](*tensors, 0, 1)
    tvmopt.load(shipped).create("adamw", [weight]).step([grad])
    np.testing.assert_array_equal(tensors[0].numpy(), weight)
