"""`optimizer.state` under the edits that users and libraries make, and checkpoints."""

import copy
import operator
import pickle
import weakref
from collections import defaultdict

import pytest
import torch

import tvmopt
import tvmopt.torch
from tests.torch.pairs import (
    FORMATS,
    assert_alike,
    assert_identical,
    bits,
    close,
    give_gradients,
    held,
    normal,
    pair,
    parameters,
    through_file,
    train,
)
from tvmopt.torch import SGD, AdamW


def halve_in_place(opt):
    opt.state[held(opt)[0]]["exp_avg"].mul_(0.5)


def replace_tensors(opt):
    for entry in opt.state.values():
        for name, value in entry.items():
            entry[name] = value * 2


def replace_memory(opt):
    for entry in opt.state.values():
        for value in dict(entry).values():
            value.data = value.data * 2


def share_memory(opt):
    """As torch.multiprocessing does to every tensor that it sends."""
    opt.state[held(opt)[0]]["exp_avg"].share_memory_()


def replace_the_table(opt):
    opt.state = defaultdict(dict)


def grow_a_parameter(opt):
    old = held(opt)[0]
    entry, new = opt.state.pop(old), torch.nn.Parameter(torch.cat([old.data, old.data]))
    for name in ("exp_avg", "exp_avg_sq"):
        entry[name] = torch.cat([entry[name], torch.zeros_like(old)])
    opt.param_groups[0]["params"][0], opt.state[new] = new, entry


EDITS = {
    "in place": halve_in_place,
    "count": lambda opt: opt.state[held(opt)[0]]["step"].zero_(),
    "count added to": lambda opt: operator.setitem(e := opt.state[held(opt)[0]], "step", e["step"].add_(4)),
    "count in a checkpoint": lambda opt: opt.state_dict()["state"][0]["step"].fill_(7),
    "tensors": replace_tensors,
    "memory": replace_memory,
    "shared": share_memory,
    "shared checkpoint": lambda opt: opt.state_dict()["state"][0]["exp_avg"].share_memory_(),
    "table": replace_the_table,
    "clear": lambda opt: opt.state.clear(),
    "clear one": lambda opt: opt.state[held(opt)[1]].clear(),
    "foreign key": lambda opt: opt.state[held(opt)[1]].update(slow_weight=torch.ones(2)),
    "grow": grow_a_parameter,
}


@pytest.mark.parametrize("edit", EDITS)
def test_edits_of_the_state_act_as_in_torch(edit):
    ours, theirs = pair(lr=0.01)
    for opt in (ours, theirs):
        train(opt)
        EDITS[edit](opt)
        train(opt, steps=[3, 4])
    assert_alike(ours, theirs)
    close(ours.state_dict()["state"][0]["exp_avg"], theirs.state_dict()["state"][0]["exp_avg"])


@pytest.mark.parametrize("alone", [False, True])
def test_a_state_tensor_that_the_user_holds_stays_live(alone):
    ours, theirs = pair(groups=lambda params: params[:1], lr=0.01)
    for opt in (ours, theirs):
        train(opt)
        [p] = held(opt)
        entry = opt.state[p]
        average = entry["exp_avg"]
        for step in range(4):
            old = average.data
            average.data = old * 0.5
            if step == 2:
                entry["exp_avg_sq"] = entry["exp_avg_sq"] * 2
            give_gradients([p], step)
            opt.step_parameter(p) if alone and opt is ours else opt.step()
        assert opt.state[p]["exp_avg"] is average
    assert_alike(ours, theirs)


@pytest.mark.parametrize("alone", [False, True])
def test_a_count_that_the_user_holds_stays_live_and_exact(alone):
    opt = AdamW(parameters())
    train(opt)
    entry = opt.state[held(opt)[0]]
    count, address = entry["step"], entry["exp_avg"].data_ptr()
    entry["step"] = count.fill_(2**24 - 1)
    for expected in (2**24, 2**24 + 1, 2**24 + 2):
        opt.step_parameter(held(opt)[0]) if alone else opt.step()
        assert count.item() == expected
    assert opt.state_dict()["state"][0]["step"].item() == expected
    assert entry["step"] is count and entry["exp_avg"].data_ptr() == address


def test_a_kept_state_dict_follows_the_steps_and_a_dropped_one_is_forgotten():
    ours, theirs = pair()
    train(ours, theirs)
    kept = [opt.state_dict()["state"] for opt in (ours, theirs)]
    train(ours, theirs)
    close(*kept)
    count = weakref.ref(kept.pop(0)[0]["step"])
    ours.step()
    assert count() is None


@pytest.mark.parametrize("momentum", [0, 0.5])
def test_sgd_lists_its_count_once_asked(momentum):
    ours, theirs = pair("SGD", momentum=momentum)
    train(ours, theirs)
    close(ours.state_dict()["state"], theirs.state_dict()["state"])
    ours.add_param_group({"params": parameters()})
    train(ours)
    assert ours.state[held(ours)[0]]["step"] == 6
    ours.load_state_dict(through_file(ours.state_dict()))
    train(ours)
    assert ours.state_dict()["state"][0]["step"] == 9


@pytest.mark.parametrize("copied", [False, True])
def test_sgd_resumes_after_a_skipped_first_step(copied):
    ours, theirs = pair("SGD", lr=0.1, momentum=0.9, dampening=0.5, ours={"skip_nonfinite": True})
    held(ours)[0].grad = torch.full_like(held(ours)[0], torch.nan)
    ours.step()
    if copied:
        ours = copy.deepcopy(ours)
    else:
        ours.load_state_dict(through_file(ours.state_dict()))
    train(ours, theirs)
    assert_alike(ours, theirs)


def test_sgd_keeps_the_count_that_its_random_bits_depend_on():
    opt = SGD(parameters(torch.bfloat16), lr=0.1, weights="stochastic")
    train(opt)
    resumed = SGD(through_file(held(opt)), weights="stochastic")
    resumed.load_state_dict(through_file(opt.state_dict()))
    train(opt, resumed)
    assert_identical(bits(resumed), bits(opt))


def test_a_state_may_be_put_in_an_empty_entry_between_steps():
    ours, theirs = pair(lr=0.01)
    for opt in (ours, theirs):
        p = held(opt)[0]
        entry = opt.state.setdefault(p, {})
        opt.step()
        entry.update(step=torch.tensor(9.0), exp_avg=torch.ones_like(p), exp_avg_sq=torch.ones_like(p))
        train(opt)
    assert_alike(ours, theirs)


def test_a_wrapper_that_copies_the_attributes_loses_no_edit():
    ours, theirs = pair(lr=0.01)
    for opt in (ours, theirs):
        train(opt)
        wrapper = object.__new__(type(opt))
        vars(wrapper).update(vars(opt))
        replace_tensors(opt)
        wrapper.state_dict()
        train(opt)
    assert_alike(ours, theirs)


def test_amsgrad_keeps_its_maximum_while_it_is_off():
    ours, theirs = pair(lr=0.01, betas=(0.9, 0.5), amsgrad=True)
    for opt in (ours, theirs):
        for step, on in enumerate([True, False, True]):
            opt.param_groups[0]["amsgrad"] = on
            train(opt, steps=[step])
    assert_alike(ours, theirs)


def test_state_stays_live_when_rows_change_its_memory_order():
    p = torch.nn.Parameter(normal((6, 4), 0).t())
    opt = tvmopt.torch.Adagrad([p])
    entry = opt.state[p]
    p.grad = dense = normal((4, 6), 1)
    opt.step()
    close(entry["sum"], dense**2)
    p.grad = dense.to_sparse(1)
    opt.step()
    close(entry["sum"], 2 * dense**2)


def test_a_group_may_change_its_format():
    opt = AdamW(parameters())
    train(opt)
    before = bits(opt)[1][0]["exp_avg"]
    opt.param_groups[0]["state"] = "bfloat16"
    assert_identical(opt.state_dict()["state"][0]["exp_avg"], before.bfloat16())


TORCH_OPTIONS = {
    "SGD": {"momentum": 0.9, "dampening": 0.3},
    "Adam": {"amsgrad": True},
    "AdamW": {},
    "Adamax": {},
    "NAdam": {"decoupled_weight_decay": True},
    "RAdam": {},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.5},
    "Adadelta": {},
    "RMSprop": {"momentum": 0.5, "centered": True},
}


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", TORCH_OPTIONS)
def test_checkpoints_move_both_ways(name, foreach):
    options = {"lr": 0.01, "weight_decay": 0.1, "foreach": foreach, **TORCH_OPTIONS[name]}
    first, unbroken = pair(name, **options)
    params = held(first)
    train(first, steps=range(2))
    second = getattr(torch.optim, name)(params)
    second.load_state_dict(through_file(first.state_dict()))
    train(second, steps=range(2, 4))
    third = getattr(tvmopt.torch, name)(params)
    third.load_state_dict(through_file(second.state_dict()))
    train(third, steps=range(4, 7))
    train(unbroken, steps=range(7))
    assert_alike(third, unbroken)


@pytest.mark.parametrize(
    ("name", "same"), [("AdamW", {"decoupled_weight_decay": True}), ("AMSGrad", {"amsgrad": True})]
)
def test_adam_continues_a_checkpoint_of_its_relatives(name, same):
    options = {"lr": 0.01, "betas": (0.9, 0.5), "weight_decay": 0.1}
    first = getattr(tvmopt.torch, name)(parameters(), **options)
    second, unbroken = torch.optim.Adam(held(first)), torch.optim.Adam(parameters(), **options, **same)
    train(first)
    second.load_state_dict(first.state_dict())
    train(unbroken, unbroken, second)
    assert_alike(second, unbroken)


def test_sparse_adams_checkpoints_move_both_ways():
    params, unbroken = parameters()[:1], torch.optim.SparseAdam(parameters()[:1])
    saved = unbroken.state_dict()
    for step, home in enumerate([tvmopt.torch, torch.optim, tvmopt.torch]):
        resumed = home.SparseAdam(params)
        resumed.load_state_dict(saved)
        for opt in (resumed, unbroken):
            held(opt)[0].grad = normal((5, 70), step).to_sparse(1)
            with torch.sparse.check_sparse_tensor_invariants():
                opt.step()
        saved = through_file(resumed.state_dict())
    assert_alike(resumed, unbroken)


def test_a_checkpoint_of_torchs_sgd_starts_no_new_buffer():
    ours, theirs = pair("SGD", lr=0.1, momentum=0.9, dampening=0.5)
    train(theirs)
    for p, q in zip(held(ours), held(theirs), strict=True):
        p.data.copy_(q)
    ours.load_state_dict(theirs.state_dict())
    train(ours, theirs)
    assert_alike(ours, theirs)


def test_momentum_that_only_a_skipped_step_asked_for_is_not_saved():
    ours, theirs = pair("SGD", lr=0.1, dampening=0.5, ours={"skip_nonfinite": True})
    train(ours, theirs)
    ours.param_groups[0]["momentum"] = theirs.param_groups[0]["momentum"] = 0.9
    held(ours)[0].grad.fill_(torch.nan)
    ours.step()
    ours.load_state_dict(ours.state_dict())
    train(ours, theirs)
    assert_alike(ours, theirs)


@pytest.mark.parametrize("how", ["file", "deepcopy", "pickle"])
@pytest.mark.parametrize("form", FORMATS)
def test_a_resumed_run_equals_the_unbroken_one(form, how):
    dtype, options = FORMATS[form]
    opt = AdamW(parameters(dtype), lr=0.01, seed=5, **options)
    train(opt)
    if how == "file":
        resumed = AdamW(through_file(held(opt)), **options)
        resumed.load_state_dict(through_file(opt.state_dict()))
    else:
        resumed = copy.deepcopy(opt) if how == "deepcopy" else pickle.loads(pickle.dumps(opt))
    train(opt, resumed, steps=range(3, 6))
    assert_identical(bits(resumed), bits(opt))
    assert opt.state[held(opt)[0]]["step"] == 6


@pytest.mark.parametrize(
    ("form", "error"),
    [("split", 0), ("master-float16", 2**-11), ("nearest-bfloat16", 2**-8), ("stochastic-8bit", 2**-4)],
)
def test_float32_loads_into_any_format_and_back_into_torch(form, error):
    dtype, options = FORMATS[form]
    theirs, back = torch.optim.AdamW(parameters()), torch.optim.AdamW(parameters())
    train(theirs)
    ours = AdamW(parameters(dtype), **options)
    ours.load_state_dict(theirs.state_dict())
    assert ours.param_groups[0]["state"] == options.get("state", "float32")
    back.load_state_dict(through_file(ours.state_dict(float32=True)))
    for p, q in zip(held(back), held(theirs), strict=True):
        for name, value in theirs.state[q].items():
            floor = error * 2**-10 * value.abs().max().item()
            torch.testing.assert_close(back.state[p][name], value, rtol=error, atol=floor, check_dtype=False)
    train(back)


def test_hidden_bits_are_saved_whatever_their_memory_order():
    p, q = (torch.nn.Parameter(normal((6, 4), 0, torch.bfloat16).t()) for _ in range(2))
    first, second = AdamW([p]), AdamW([q])
    train(first)
    second.load_state_dict(through_file(first.state_dict()))
    assert first.state[p]["weight_low"].any()
    assert_identical(second.state[q], first.state[p])


def test_the_float32_export_has_the_whole_split_weight():
    params = parameters(torch.bfloat16)
    exact = [p.detach().float().requires_grad_() for p in params]
    ours, theirs = AdamW(params), torch.optim.AdamW(exact)
    train(ours, steps=[0])
    for p, q in zip(params, exact, strict=True):
        q.grad = p.grad.float()
    theirs.step()
    assert "weight_low" in ours.state_dict()["state"][0]
    ours.export_float32, by_keyword = True, AdamW(params, export_float32=True)
    by_keyword.load_state_dict(ours.state_dict())
    for opt in (ours, copy.deepcopy(by_keyword)):
        close([entry["weight_master"] for entry in opt.state_dict()["state"].values()], exact)


def test_torch_cannot_mistake_8bit_codes_for_values():
    ours, theirs = pair(ours={"state": "8bit"})
    train(ours)
    theirs.load_state_dict(ours.state_dict())
    with pytest.raises(KeyError, match="exp_avg"):
        train(theirs)


@pytest.mark.parametrize(
    ("dtype", "float32"),
    [(torch.bfloat16, False), (torch.float32, False), (torch.bfloat16, True), (torch.float64, True)],
)
def test_hidden_bits_that_torch_has_cast_are_dropped(dtype, float32):
    params = parameters(torch.bfloat16)
    ours, theirs = AdamW(params), torch.optim.AdamW(parameters(dtype))
    train(ours)
    theirs.load_state_dict(ours.state_dict(float32))
    ours.load_state_dict(theirs.state_dict())
    assert not ours.state[params[0]]["weight_low"].any()


def test_state_dict_hooks_see_and_change_the_states():
    ours, other = AdamW(parameters()), AdamW(parameters())
    train(ours)
    ours.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    seen = []
    other.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    other.register_load_state_dict_post_hook(lambda opt: seen.append(len(opt.state)))
    other.load_state_dict(ours.state_dict())
    assert seen == [3]
    assert_identical(other.state_dict()["state"], ours.state_dict()["wrapped"]["state"])


DAMAGE = {
    "shape": lambda saved: saved["state"][2].update(exp_avg=torch.zeros(9)),
    "lacks the state 'exp_avg_sq'": lambda saved: saved["state"][2].pop("exp_avg_sq"),
    "has both": lambda saved: saved["state"][2].update(exp_avg_8bit=torch.zeros((), dtype=torch.uint8)),
    "no 'step'": lambda saved: saved["state"][2].pop("step"),
    "expected a dict": lambda saved: saved["state"].update({2: 1.5}),
    "2 parameters": lambda saved: saved["param_groups"][0]["params"].pop(),
    "0 parameter groups": lambda saved: saved["param_groups"].clear(),
    "lacks 'state'": lambda saved: saved.pop("state"),
    "eps": lambda saved: saved["param_groups"][0].update(eps=-1),
    "not for adamw": lambda saved: saved.update(SGD(parameters()).state_dict()),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_refused_checkpoint_changes_nothing(words):
    opt, other = AdamW(parameters()), AdamW(parameters(), lr=0.5)
    train(opt, other)
    train(other)
    before, saved = bits(opt), through_file(other.state_dict())
    DAMAGE[words](saved)
    with pytest.raises(tvmopt.Error, match=words):
        opt.load_state_dict(saved)
    assert_identical(bits(opt), before)
    assert opt.param_groups[0]["lr"] == 1e-3
