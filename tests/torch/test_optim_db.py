"""The cases of torch's own optimizer database, for every class that torch has too. CI runs them all."""

import contextlib
import copy
import warnings

import pytest
import torch

import tvmopt.torch
from tests.torch.pairs import IN_TORCH, close, held, normal, parameters, through_file

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", IN_TORCH)]

# Options that are refused by name.
REFUSED = ("differentiable",)
# torch's errors that are none here, by their descriptions.
ACCEPTED = {
    "complex not supported": "SparseAdam takes complex parameters as the other classes do",
    "betas must be either both floats or both Tensors": "a number and a tensor may be mixed",
    "lr as Tensor doesn't work with foreach & not capturable": "foreach is ignored",
    r"betas\[0\] as a Tensor is not supported for capturable=False and foreach=True": "likewise",
    "0 < eta1 < 1 < eta2": "both of Rprop's etas have the same domain",
}
SHAPES = [(5, 70), (3, 4), (1, 1)]


@pytest.fixture
def info(name):
    # Importing it changes the settings of hypothesis, so it must wait until all tests are collected.
    from torch.testing._internal.common_optimizers import optim_db

    [found] = (each for each in optim_db if each.optim_cls.__name__ == name)
    return found


def cases(info):
    """Each set of options, alone and with each of foreach, fused and differentiable."""
    from torch.testing._internal.common_optimizers import _get_optim_inputs_including_global_cliquey_kwargs

    found = _get_optim_inputs_including_global_cliquey_kwargs("cpu", torch.float32, info)
    assert len(found) >= 4
    return found


def made(cls, case, dtype, **changes):
    return cls(parameters(dtype, SHAPES), **copy.deepcopy(case.kwargs) | changes)


def step(opt, number, sparse):
    for i, p in enumerate(held(opt)):
        grad = normal(p.shape, 100 * number + 10 + i, p.dtype)
        p.grad = (grad * (normal(p.shape, 100 * number + 20 + i) > 0)).to_sparse() if sparse else grad
    with torch.sparse.check_sparse_tensor_invariants():
        opt.step()


def follow_torch(info, case, dtype, sparse):
    """Three steps each from the start, from our checkpoint in torch, and from torch's checkpoint here."""
    cls = getattr(tvmopt.torch, info.optim_cls.__name__)
    for option in filter(case.kwargs.get, REFUSED):
        with pytest.raises(tvmopt.InvalidValueError, match=option):
            made(cls, case, dtype)
        return
    plain = {option: False for option in ("foreach", "fused") if option in case.kwargs}
    ours, theirs = made(cls, case, dtype), made(info.optim_cls, case, dtype, **plain)
    assert isinstance(ours, info.optim_cls) and ours.defaults.keys() == theirs.defaults.keys()
    for number in range(6):
        if number == 3:
            saved = [through_file(opt.state_dict()) for opt in (ours, theirs)]
            saved[0]["param_groups"][0].update(plain)
            theirs.load_state_dict(saved[0])
            ours.load_state_dict(saved[1])
        for opt in (ours, theirs):
            step(opt, number, sparse)
        close(held(ours), held(theirs))
        for p, q in zip(held(ours), held(theirs), strict=True):
            close(dict(ours.state[p]), {key: torch.as_tensor(x) for key, x in theirs.state[q].items()})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
def test_every_case_follows_torch(info, name, dtype, subtests, monkeypatch):
    if name == "Muon":  # which torch iterates in bfloat16
        monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    if dtype.is_complex and not info.supports_complex:
        pytest.skip("torch has nothing to compare with")
    for case in cases(info):
        with subtests.test(case.desc):
            follow_torch(info, case, dtype, info.only_supports_sparse_grads)


def test_sparse_gradients_follow_torch(info, subtests):
    if not info.supports_sparse:
        pytest.skip("torch takes none, or no others")
    for case in cases(info):
        # torch refuses decay here, and its momentum also moves the elements that are not listed.
        if not (case.kwargs.get("weight_decay") or case.kwargs.get("momentum")):
            with subtests.test(case.desc):
                follow_torch(info, case, torch.float32, sparse=True)


def test_torchs_errors_are_errors_here(info, name, subtests):
    for error in info.optim_error_inputs_func(device="cpu", dtype=torch.float32):
        case = error.optimizer_error_input
        errors = error.error_type, tvmopt.Error
        with subtests.test(case.desc), warnings.catch_warnings():
            warnings.simplefilter("error")
            with contextlib.nullcontext() if case.desc in ACCEPTED else pytest.raises(errors):
                params = parameters(shapes=SHAPES) if case.params is None else case.params
                opt = getattr(tvmopt.torch, name)(params, **case.kwargs)
                for p in held(opt):
                    p.grad = torch.zeros_like(p)
                opt.step()
