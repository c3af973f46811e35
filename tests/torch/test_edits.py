"""Edits of `optimizer.state` through torch's own keys, in formats that keep other keys."""

import copy
import gc
import weakref

import pytest
import torch

import tvmopt
from tests.torch.pairs import FORMATS, assert_identical, bits, held, normal, parameters, through_file, train
from tvmopt.torch import SGD, AdamW, optimizer_class

MOMENTS = ("exp_avg", "exp_avg_sq")


def trained(form):
    """An optimizer whose rows have moments of very different sizes."""
    dtype, options = FORMATS[form]
    [p] = parameters(dtype, [(32, 32)])
    opt = AdamW([p], **options)
    p.grad = (normal(p.shape, 7) * torch.logspace(0, -2, 32)[:, None]).to(dtype)
    opt.step()
    return opt, p


def values(opt):
    return copy.deepcopy(opt.state_dict(float32=True)["state"][0])


def replace_weight(opt, data, anew):
    [p] = held(opt)
    p.grad = None
    if anew:
        opt.param_groups[0]["params"][0] = new = torch.nn.Parameter(data)
        opt.state[new] = opt.state.pop(p)
    else:
        p.data = data


RESIZES = {
    "grow": lambda x: torch.cat([x, torch.zeros_like(x[:5])]),
    "prune": lambda x: x[4:].clone(),
}


@pytest.mark.parametrize("anew", [False, True])
@pytest.mark.parametrize("resize", RESIZES)
@pytest.mark.parametrize("form", FORMATS)
def test_a_weight_and_its_moments_may_be_resized(form, resize, anew):
    opt, p = trained(form)
    before, change = values(opt), RESIZES[resize]
    replace_weight(opt, change(p.data), anew)
    entry = opt.state[held(opt)[0]]
    for name in MOMENTS:
        entry[name] = change(entry[name])
    after = values(opt)
    for name in MOMENTS:
        # Blocks now have other scales, below whose range a value is rounded again.
        floor = 2**-14 * before[name].abs().max().item() * (form == "stochastic-8bit")
        torch.testing.assert_close(after[name], change(before[name]), rtol=0, atol=floor)
    if "weight_master" in before:
        kept = change(before["weight_master"]) if resize == "grow" else held(opt)[0].detach().float()
        assert_identical(after["weight_master"], kept)
    train(opt, steps=[1])
    assert opt.state[held(opt)[0]]["step"] == 2


@pytest.mark.parametrize(
    "rule",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in ("adamax", "rowwise_adagrad")))
        for name in sorted(set(tvmopt.list_rules()))
    ],
)
def test_every_rules_8bit_states_may_be_pruned_in_a_copy(rule):
    first = optimizer_class(rule)(parameters(torch.bfloat16, [(32, 24)]), state="8bit")
    train(first)
    opt, before = copy.deepcopy(first), values(first)
    [p] = held(opt)
    unpruned = "weight_master", "exp_avg_sq_col"
    pruned = {name: x[4:] for name, x in before.items() if x.shape[:1] == (32,) and name not in unpruned}
    replace_weight(opt, p.data[4:].clone(), anew=False)
    for name in pruned:
        opt.state[p][name] = opt.state[p][name][4:]
    after = values(opt)
    for name, expected in pruned.items():
        torch.testing.assert_close(after[name], expected, rtol=0, atol=2**-14 * expected.abs().max().item())
    train(opt)
    assert opt.state[p]["step"] == 6


def assign(entry, name):
    entry[name] = torch.zeros_like(entry[name])


RESETS = {
    "assigned": assign,
    "assigned unread": lambda entry, name: entry.update({name: torch.zeros(32, 32)}),
    "in place": lambda entry, name: entry[name].zero_(),
    "through data": lambda entry, name: name in entry and entry.get(name).data.zero_(),
    "popped": lambda entry, name: entry.setdefault(name, entry.pop(name) * 0),
}


@pytest.mark.parametrize("reset", RESETS)
@pytest.mark.parametrize("form", FORMATS)
def test_a_moment_may_be_reset(form, reset):
    opt, p = trained(form)
    expected = values(opt) | {"exp_avg": torch.zeros(32, 32)}
    RESETS[reset](opt.state[p], "exp_avg")
    twin = copy.deepcopy(opt)
    assert_identical([values(opt), values(twin)], [expected, expected])


@pytest.mark.parametrize("form", FORMATS)
def test_a_parameter_starts_afresh_without_torchs_keys(form):
    opt, p = trained(form)
    before = values(opt)
    for name in ("step", *MOMENTS):
        del opt.state[p][name]
    p.grad.zero_()
    opt.param_groups[0]["lr"] = 0
    opt.step()
    assert_identical(values(opt), before | dict.fromkeys(MOMENTS, torch.zeros(32, 32)))


def test_8bit_momentum_may_be_set_to_none():
    [p] = parameters(shapes=[(300,)])
    opt = SGD([p], momentum=0.9, dampening=0.5, state="8bit")
    train(opt)
    opt.state[p]["momentum_buffer"], p.grad = None, torch.ones_like(p)
    opt.step()
    assert_identical(opt.state[p]["momentum_buffer"], p.grad)


@pytest.mark.parametrize("alone", [False, True])
def test_decoded_values_stay_live_while_they_are_held(alone):
    opt, p = trained("stochastic-8bit")
    step = (lambda: opt.step_parameter(p)) if alone else opt.step
    rows, dropped = opt.state[p]["exp_avg"][:8], weakref.ref(opt.state[p]["exp_avg_sq"])
    for _ in range(2):
        step()
        assert rows.any()
        assert_identical(rows, values(opt)["exp_avg"][:8])
        rows.zero_()
    gc.collect()
    assert dropped() is None
    p.grad.zero_()
    step()
    assert not values(opt)["exp_avg"][:8].any() and values(opt)["exp_avg"][8:].any()


def test_reading_decoded_values_changes_nothing():
    (read, p), (unread, _) = trained("stochastic-8bit"), trained("stochastic-8bit")
    for step in range(3):
        assert_identical(read.state[p]["exp_avg"], values(unread)["exp_avg"])
        train(read, unread, steps=[step])
    assert_identical(bits(read), bits(unread))
    assert list(read.state[p]) == [
        "step",
        "exp_avg_8bit",
        "exp_avg_scale",
        "exp_avg_sq_8bit",
        "exp_avg_sq_scale",
    ]


@pytest.mark.parametrize("anew", [False, True])
@pytest.mark.parametrize(
    ("rows", "other"),
    [(slice(4, None), lambda x: x), (slice(4, None), torch.clone), (list(range(32))[::-1], lambda x: x)],
    ids=["sliced", "sliced and cloned", "reordered"],
)
def test_codes_that_have_left_their_scales_are_refused(rows, other, anew):
    opt, p = trained("stochastic-8bit")
    entry, right = opt.state[p], values(opt)
    entry.update({name: x[rows] if x.shape == p.shape else other(x) for name, x in entry.items()})
    replace_weight(opt, p.data[rows], anew)
    with pytest.raises(tvmopt.FormatError, match=r"exp_avg_8bit of parameter 0 .*\['exp_avg'\]"):
        train(opt)
    entry.update({name: right[name][rows] for name in MOMENTS})
    train(opt)


def test_codes_that_were_sliced_in_a_checkpoint_are_refused():
    opt, p = trained("stochastic-8bit")
    saved = through_file(opt.state_dict())
    saved["state"][0] = {name: x[4:] if x.shape == p.shape else x for name, x in saved["state"][0].items()}
    with pytest.raises(tvmopt.FormatError, match="exp_avg_8bit"):
        AdamW([torch.nn.Parameter(p.data[4:])]).load_state_dict(saved)


def test_codes_may_be_masked_or_restored_with_their_scales():
    opt, p = trained("stochastic-8bit")
    first, saved, mask = values(opt), copy.deepcopy(opt.state[p]), normal((32, 32), 3) > 0
    opt.state[p]["exp_avg_8bit"] = opt.state[p]["exp_avg_8bit"] * mask
    assert_identical(values(opt)["exp_avg"], first["exp_avg"] * mask)
    opt.state[p].update(saved)
    assert_identical(values(opt), first)


def test_a_sparse_table_keeps_each_rows_range_as_it_grows():
    [p] = parameters(shapes=[(2, 4)])
    opt, p.grad = AdamW([p], state="8bit"), torch.tensor([[1.0] * 4, [1e-7] * 4]).to_sparse(1)
    opt.step()
    expected = {name: RESIZES["grow"](opt.state[p][name]) for name in MOMENTS}
    replace_weight(opt, RESIZES["grow"](p.data), anew=False)
    opt.state[p].update(expected)
    assert_identical(values(opt)["exp_avg"], expected["exp_avg"])


def test_moments_that_did_not_grow_with_their_weight_are_named():
    opt, p = trained("split")
    replace_weight(opt, RESIZES["grow"](p.data), anew=False)
    with pytest.raises(tvmopt.FormatError, match=r"^exp_avg of parameter 0 has shape \(32, 32\)"):
        train(opt)
