"""Wrote the files in c7f79d1/, which must never be written again by later code.

    PYTHONPATH=RELEASE python tests/compatibility/write.py tests/compatibility/NAME

It runs under the release, so it imports nothing of the tests. They import its cases and inputs.
"""

import contextlib
import copy
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

import tvmopt

STEPS, SEED, LR = 3, 7, 0.05
SHAPE = (3, 299)  # 8-bit blocks end in other places when they restart at each row
ROWS = np.array([2, 0, 2])

EIGHT_BIT = {"weights": "stochastic", "state": "8bit"}
# A rule, the weight's dtype and the storage. Those named "rows" take row gradients.
CHECKPOINTS = {
    "float32": ("adamw", np.float32, {}),
    "float64": ("adamw", np.float64, {}),
    "split": ("adamw", bfloat16, {"weights": "split"}),
    "master-float16": ("adamw", np.float16, {"weights": "master", "state": "float16"}),
    "nearest-bfloat16": ("adamw", bfloat16, {"weights": "nearest", "state": "bfloat16"}),
    "8bit-adamw": ("adamw", bfloat16, EIGHT_BIT),
    "8bit-adamw-rows": ("adamw", bfloat16, EIGHT_BIT),
    **{f"8bit-{x}": (x, np.float32, {"state": "8bit"}) for x in ("adamax", "adabelief", "lion")},
    "rowwise-rows": ("rowwise_adagrad", np.float32, {}),
}

WIDENED = ("adamax", "lion")  # a state of each had 8 bits in the release, and has 16 now
WIDENED_CLASSES = ("Adamax", "AdaBelief", "Lion", "Signum", "Adadelta")
# For each distributed checkpoint, its classes and whether their state dicts are flattened.
DISTRIBUTED = {"whole": (WIDENED_CLASSES, False), "flat": (["Lion"], True), "sharded": (["AdaBelief"], False)}
# For each kernel, its rule, the weight's dtype and the options of its build.
C_STATES = {
    "nadam_f32": ("nadam", np.float32, {}),
    "adamw_bf16_split": ("adamw", bfloat16, {"switches": {"amsgrad": False}}),
    "adamw_f32_state_8bit": ("adamw", np.float32, {"switches": {"amsgrad": False}, "state": "8bit"}),
    **{f"{x}_f32_state_8bit": (x, np.float32, {"state": "8bit"}) for x in WIDENED},
}

TUNED = {"rules": "sgd", "target": "x86-64", "switches": {"momentum": False}}


def values(seed, dtype, shape=SHAPE):
    # NumPy promises to keep this generator's stream.
    return np.random.RandomState(seed).standard_normal(shape).astype(dtype)


def gradient(name, step, dtype):
    return (ROWS, values(step, dtype)) if name.endswith("rows") else values(step, dtype)


def write_checkpoints(folder):
    for name, (rule, dtype, storage) in CHECKPOINTS.items():
        weight = values(0, dtype)
        opt = tvmopt.create(rule, [weight], lr=LR, seed=SEED, **storage)
        for step in range(1, STEPS + 1):
            grad = gradient(name, step, dtype)
            opt.step([tvmopt.Rows(*grad) if isinstance(grad, tuple) else grad])
        opt.save(folder / f"{name}.safetensors")
        decoded = opt.state_dict(float32=True)["state"][0]
        np.savez_compressed(folder / f"{name}.npz", weight=weight.astype(np.float64), **decoded)


def named_parameters():
    return {"fc.weight": values(0, np.float32, (4, 5)), "fc.bias": values(1, np.float32, 4)}


def named_gradients(step):
    """The bias misses a step, so the two differ in their counts and scalars."""
    grads = {name: values(10 + step, x.dtype, x.shape) for name, x in named_parameters().items()}
    return grads | ({"fc.bias": None} if step == 1 else {})


def write_named_checkpoint(folder):
    params = named_parameters()
    opt = tvmopt.create("nadam", params, lr=LR)
    for step in range(STEPS):
        opt.step(named_gradients(step))
    opt.save(folder / "named.safetensors")
    saved = {name: x.copy() for name, x in params.items()}
    opt.step(named_gradients(STEPS))
    np.savez(folder / "named.npz", **saved, **{f"next {name}": x for name, x in params.items()})


def c_program(kernel, folder):
    """A function that steps a weight in place, with the state that a file holds or, if it is new, will."""
    rule, dtype, options = C_STATES[kernel]
    tvmopt.build(rule, folder, dtypes=np.dtype(dtype).name, c="kept", **options)
    names = [
        f"-DKERNEL=kept_{kernel}",
        f"-DHYPER=kept_{rule}_hyper",
        f"-DDEFAULTS=KEPT_{rule.upper()}_DEFAULTS",
    ]
    sizes = [f"-DROWS={SHAPE[0]}", f"-DWIDTH={SHAPE[1]}", f"-DITEM={np.dtype(dtype).itemsize}", f"-DLR={LR}"]
    source, program = Path(__file__).with_name("step.c"), folder / "step"
    link = [folder / "libkept.a", "-lm", "-o", program]
    subprocess.run(["cc", f"-I{folder}", *names, *sizes, source, *link], check=True)

    def step(weight, grad, state):
        given = weight.tobytes() + grad.tobytes()
        done = subprocess.run([program, state], input=given, stdout=subprocess.PIPE, check=True)
        weight[...] = np.frombuffer(done.stdout, dtype).reshape(SHAPE)

    return step


def write_c_states(folder, scratch):
    for kernel, (_, dtype, _) in C_STATES.items():
        step, weight = c_program(kernel, scratch / kernel), values(0, dtype)
        state = scratch / kernel / "state"
        for number in range(1, STEPS + 1):
            step(weight, values(number, dtype), state)
        shutil.copy(state, folder / f"{kernel}.bin")
        saved = weight.astype(np.float32)
        step(weight, values(STEPS + 1, dtype), state)
        np.savez_compressed(folder / f"{kernel}.npz", weight=saved, next=weight.astype(np.float32))


def torch_optimizer():
    import torch

    import tvmopt.torch

    def parameter(seed, dtype):
        return torch.nn.Parameter(torch.from_numpy(values(seed, np.float32, (2, 150))).to(dtype))

    groups = [
        {"params": [parameter(0, torch.float32)]},
        {"params": [parameter(1, torch.bfloat16)], "lr": 2 * LR},
        {"params": [parameter(2, torch.float32)], "state": "8bit", "betas": (0.8, 0.99)},
    ]
    return tvmopt.torch.AdamW(groups, lr=LR, max_grad_norm=20.0, seed=SEED, threads=1)


def torch_parameters(opt):
    return [p for group in opt.param_groups for p in group["params"]]


def torch_step(opt, step):
    import torch

    for place, p in enumerate(torch_parameters(opt)):
        p.grad = torch.from_numpy(values(10 * step + place, np.float32, tuple(p.shape))).to(p.dtype)
    opt.step()
    opt.zero_grad()


def write_torch(folder):
    import torch

    opt = torch_optimizer()
    for step in range(1, STEPS + 1):
        torch_step(opt, step)
    (folder / "optimizer.pickle").write_bytes(pickle.dumps(opt))
    torch.save(opt.state_dict(), folder / "state_dict.pt")
    weights = [p.detach() for p in torch_parameters(opt)]
    expected = copy.deepcopy({"weights": weights, "decoded": opt.state_dict(float32=True)})
    torch_step(opt, STEPS + 1)
    torch.save(expected | {"next": weights}, folder / "expected.pt")


def write_torch_8bit(folder):
    """Rules of which a later release may keep some states wider."""
    import torch

    import tvmopt.torch

    kept = {}
    for name in WIDENED_CLASSES:
        p = torch.nn.Parameter(torch.from_numpy(values(0, np.float32, (2, 150))))
        opt = getattr(tvmopt.torch, name)([p], lr=LR, state="8bit")
        for step in range(1, STEPS + 1):
            torch_step(opt, step)
        kept[name] = opt, opt.state_dict(), opt.state_dict(float32=True)["state"][0]
    (folder / "8bit.pickle").write_bytes(pickle.dumps(kept))


def with_optimizer(name, sharded):
    """Two processes divide the weight unevenly."""
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    import tvmopt.torch

    model = torch.nn.Linear(150, 3, bias=False)
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    return model, getattr(tvmopt.torch, name)(model.parameters(), lr=LR, state="8bit")


def gathered_values(opt):
    [entry] = opt.state_dict(float32=True)["state"].values()
    return {key: (x.full_tensor() if hasattr(x, "full_tensor") else x).float() for key, x in entry.items()}


def write_distributed(rank, folder, kind, store=None):
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

    if store:
        torch.distributed.init_process_group("gloo", store.as_uri(), world_size=2, rank=rank)
    (names, flat), saved, decoded = DISTRIBUTED[kind], {}, {}
    for name in names:
        model, opt = with_optimizer(name, sharded=bool(store))
        for step in range(1, STEPS + 1):
            model(torch.from_numpy(values(10 * step + rank, np.float32, (4, 150)))).square().sum().backward()
            opt.step()
            opt.zero_grad()
        options = StateDictOptions(flatten_optimizer_state_dict=flat)
        saved[name] = get_optimizer_state_dict(model, opt, options=options)
        decoded[name] = gathered_values(opt)
    with contextlib.chdir(folder):  # the checkpoint records its path
        dcp.save(saved, checkpoint_id=kind)
    if rank == 0:
        torch.save(decoded, folder / f"{kind}.pt")


def write_all_distributed(folder, scratch):
    import torch

    write_distributed(0, folder, "whole")
    write_distributed(0, folder, "flat")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.spawn(write_distributed, (folder, "sharded", scratch / "store"), nprocs=2)


def write_manifest(folder, scratch):
    variants = {"dtypes": "bfloat16", "state": "8bit", "rows": True}
    bundle = tvmopt.build(["lamb", "rowwise_adagrad"], scratch / "bundle", "x86-64", **variants)
    shutil.copy(bundle / "manifest.json", folder)
    command = [sys.executable, "-m", "tvmopt", "inspect", "bundle", "--json"]
    report = json.loads(subprocess.run(command, cwd=scratch, stdout=subprocess.PIPE, check=True).stdout)
    (folder / "kernels.json").write_text(json.dumps(report["targets"][0]["kernels"], indent=1) + "\n")


def write_log(folder):
    from tvmopt.runtime import rounds

    rounds.FOOTPRINT = 1 << 20  # the times don't matter
    # Builds take a log's knobs only if its winner was kept.
    while not tvmopt.tune(**TUNED, trials=8, threads=1, logs=folder)[0]["kept"]:
        shutil.rmtree(folder)


def main(out):
    def folder(name):
        (out / name).mkdir(parents=True)
        return out / name

    write_checkpoints(folder("checkpoints"))
    write_named_checkpoint(out / "checkpoints")
    write_torch(folder("torch"))
    write_torch_8bit(out / "torch")
    with tempfile.TemporaryDirectory() as scratch:
        write_c_states(folder("c"), Path(scratch))
        write_all_distributed(folder("distributed"), Path(scratch))
        write_manifest(folder("bundle"), Path(scratch))
    write_log(folder("logs"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
