"""Small models, and ways to run ours beside torch's unfused optimizers."""

import copy
import io

import torch

import tvmopt.torch

IN_TORCH = sorted(set(tvmopt.torch.BUILT_IN) & set(torch.optim.__all__))
SHAPES = [(5, 70), (300,), ()]

# As dtype and options. Between them these use every weight mode and state format.
FORMATS = {
    "float32": (torch.float32, {}),
    "split": (torch.bfloat16, {"weights": "split"}),
    "master-float16": (torch.float16, {"weights": "master", "state": "float16"}),
    "nearest-bfloat16": (torch.bfloat16, {"weights": "nearest", "state": "bfloat16"}),
    "stochastic-8bit": (torch.bfloat16, {"weights": "stochastic", "state": "8bit"}),
}


def normal(shape, seed, dtype=torch.float32):
    drawn = torch.complex64 if dtype.is_complex else torch.float32
    return torch.randn(shape, dtype=drawn, generator=torch.Generator().manual_seed(seed)).to(dtype)


def parameters(dtype=torch.float32, shapes=SHAPES):
    return [torch.nn.Parameter(normal(shape, i, dtype)) for i, shape in enumerate(shapes)]


def held(opt):
    return [p for group in opt.param_groups for p in group["params"]]


def give_gradients(params, step):
    for i, p in enumerate(params):
        p.grad = normal(p.shape, 1000 + 100 * step + i, p.dtype).to(p.device)


def train(*optimizers, steps=range(3)):
    for opt in optimizers:
        for step in steps:
            give_gradients(held(opt), step)
            opt.step()


def pair(name="AdamW", groups=lambda params: params, ours=None, **options):
    """Our optimizer and torch's, over equal parameters."""
    return (
        getattr(tvmopt.torch, name)(groups(parameters()), **options, **(ours or {})),
        getattr(torch.optim, name)(groups(parameters()), **options),
    )


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=2e-6, check_dtype=False)


def assert_alike(ours, theirs):
    """Weights and every state that torch keeps."""
    for p, q in zip(held(ours), held(theirs), strict=True):
        close(p, q)
        for name, value in theirs.state.get(q, {}).items():
            close(ours.state[p][name], torch.as_tensor(value))


def bits(opt):
    """Everything that a step may change."""
    return copy.deepcopy(([p.detach() for p in held(opt)], opt.state_dict()["state"]))


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def through_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def network(dtype=torch.float32):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = torch.nn.Linear(40, 15), torch.nn.Tanh(), torch.nn.Linear(15, 1)
    return torch.nn.Sequential(*layers).to(dtype)


def loss_of(model, seed):
    inputs = normal((8, 40), seed, next(model.parameters()).dtype)
    return (model(inputs).float() - 1).square().mean()


def fit(model, opt, seeds):
    for seed in seeds:
        opt.zero_grad()
        loss_of(model, seed).backward()
        opt.step()
