"""Reads a parameter group, which schedulers and users may change at any time."""

import itertools
import numbers
import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..runtime.abi.options import parse_seed
from ..runtime.abi.signature import Signature, parse_flag
from ..runtime.errors import InvalidValueError
from ..runtime.state.parameter import Storage
from ..runtime.step.engine import Gate, parse_gate
from ..runtime.step.settings import Settings

TORCH_DEFAULTS = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}
STORAGE_DEFAULTS = {"weights": None, "state": "float32"}
_STEP_DEFAULTS = {"duplicates": None, "max_grad_norm": None, "skip_nonfinite": False, "seed": 0}
GROUP_DEFAULTS = {**TORCH_DEFAULTS, **STORAGE_DEFAULTS, **_STEP_DEFAULTS}
OPTIMIZER_DEFAULTS = {"bundle": None, "threads": None, "shard_group": None}

# torch's Adam reads these from a checkpoint's groups, and would otherwise take them to be False.
IMPLIED = {"adamw": {"decoupled_weight_decay": True}, "amsgrad": {"amsgrad": True}}

_REFUSED = {
    "capturable": "a step can't be captured in a CUDA graph",
    "differentiable": "autograd can't see into the kernels",
}


@dataclass(frozen=True)
class Variant:
    """The options that choose a parameter's kernels and buffers."""

    storage: Storage
    switches: frozenset[str]


def _is_constant(value: Any) -> bool:
    """False for what can change in place, such as a list or a tensor."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, numbers.Number | np.generic | str | torch.dtype | None)


def _with_signed_lr(rule: Signature) -> Signature:
    lr = rule.hypers.get("lr")
    if lr is None or lr.low != 0:
        return rule
    return replace(rule, options={**rule.options, "lr": replace(lr, low=None)})


class Options:
    """A group's options, checked. `values` is its row of hyperparameters.

    As in torch, only a `new` group must have lr >= 0: linear schedules end just below zero.
    """

    def __init__(self, rule: Signature, group: Mapping[str, Any], new: bool = False) -> None:
        self._rule, self._hypers, implied = rule, list(rule.hypers), IMPLIED.get(rule.name, {})
        names = [*rule.hypers, *rule.switches, *GROUP_DEFAULTS, *implied]
        for name in names:
            if name not in group:
                raise InvalidValueError(f"a parameter group has no {name!r}")
        for name, reason in _REFUSED.items():
            if group[name]:
                raise InvalidValueError(f"{name}=True is not supported: {reason}")
        for name in implied:
            if not parse_flag(name, group[name]):
                raise InvalidValueError(f"{name}=False is not supported by {rule.name}; use Adam")
        given = {name: group[name] for name in rule.options}
        self._settings = Settings(rule if new else _with_signed_lr(rule), [], given)
        storage = Storage.parse(group["weights"], group["state"], group["duplicates"])
        self.variant = Variant(storage, self._settings.switches)
        self.gate = parse_gate(group["max_grad_norm"], group["skip_nonfinite"]) or Gate()
        self.seed = parse_seed(group["seed"])
        self.values: np.ndarray = self._settings.values({})
        self._read = operator.itemgetter(*names)
        self._first = [value if _is_constant(value) else object() for value in self._read(group)]

    def follow(self, group: Mapping[str, Any]) -> bool:
        """Take up the group's hyperparameters. False if any other option has changed."""
        try:
            now = self._read(group)
        except KeyError:
            return False
        changed = list(map(operator.is_not, now, self._first))
        if any(changed[len(self._hypers) :]):
            fresh = Options(self._rule, group)
            if (fresh.variant, fresh.gate, fresh.seed) != (self.variant, self.gate, self.seed):
                return False
            vars(self).update(vars(fresh))
        else:
            hypers = itertools.compress(zip(self._hypers, now, strict=False), changed)
            self.values = self._settings.values(dict(hypers))
        return True
