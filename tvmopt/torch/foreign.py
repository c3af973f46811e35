"""What other libraries' optimizers have that ours must understand: their checkpoints, and extra keywords."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..runtime.abi.job import Clock
from ..runtime.abi.signature import Signature
from ..runtime.abi.spec import MODE
from ..runtime.errors import FormatError, InvalidValueError
from ..runtime.state.parameter import Parameter

_NESTED = "__bnb_optimizer_quant_state__"
_ADAM = ("exp_avg", "exp_avg_sq")
_NUMBERED = {"adam": _ADAM, "adamw": _ADAM, "lion": ("exp_avg",)}  # bitsandbytes' state1 and state2
_PARTS = [f"{part}{number}" for part in ("state", "qmap", "absmax") for number in (1, 2)]
_BLOCKS = (256, 2048)  # today's, and that of its earlier releases
# Keywords that are taken with this value alone.
_FIXED: dict[str, dict[str, Any]] = {
    "adopt": {"corrected_weight_decay": False, "caution": False},
    "cautious_adamw": {
        "amsgrad": False,
        "caution": True,
        "corrected_weight_decay": False,
        "clipping_threshold": None,
    },
    "prodigy": {"fsdp_in_use": False, "slice_p": 1},
}
# The scalars that they keep in each group: the group's key, and ours.
_GROUPED = {
    "prodigy": {name: name for name in ("d", "d_max", "d_numerator", "k")},
    "schedule_free_adamw": {"k": "step", "lr_max": "lr_max", "weight_sum": "weight_sum"},
}
_ABSENT_AT_ZERO = {"ademamix": "exp_avg_fast", "prodigy": "exp_avg"}  # when the first beta is


def is_bitsandbytes(entry: Any) -> bool:
    """Its optimizers number their states, and keep the count beside them."""
    return isinstance(entry, Mapping) and (_NESTED in entry or "state1" in entry) and "step" in entry


def translated(rule: str, entry: Mapping[str, Any], label: str) -> Mapping[str, Any]:
    """An entry under torch's keys."""
    if rule in _NUMBERED and is_bitsandbytes(entry):
        return _from_bitsandbytes(rule, entry, f"bitsandbytes' state of {label}")
    if rule == "lion" and "exp_avg" in entry:
        return {"step": 1, **entry}  # lion-pytorch does not count
    return entry


def dequantised(value: Any) -> Any:
    """torchao keeps a state in a tensor subclass, which can decode itself."""
    return value.dequantize() if type(value).__module__.startswith("torchao.optim.") else value


def _from_bitsandbytes(rule: str, entry: Mapping[str, Any], where: str) -> dict[str, Any]:
    flat = {**entry, **entry.get(_NESTED, {})}
    found, names = [n for n in (1, 2) if f"state{n}" in flat], _NUMBERED[rule]
    if len(found) != len(names):
        raise FormatError(f"{where} has {len(found)} moments, expected {len(names)} for {rule}")
    if "unorm_vec" in flat or "gnorm_vec" in flat:
        raise FormatError(f"{where} is from a run with max_unorm or percentile_clipping, which {rule} lacks")
    for n in found:
        if isinstance(state := flat[f"state{n}"], torch.Tensor) and not state.is_contiguous():
            # It takes the weight's strides. Its GPU kernels then ignore them, and its CPU code does not.
            raise FormatError(
                f"{where} has a state{n} that is not contiguous, whose order depends on where it ran; "
                "replace each such x by x.as_strided(x.shape, x.contiguous().stride()) for a run on a GPU, "
                "or by x.contiguous() for one on the CPU"
            )
    moments = {
        name: _values(flat[f"state{n}"], flat.get(f"qmap{n}"), flat.get(f"absmax{n}"), where)
        for n, name in zip(found, names, strict=True)
    }
    return {key: value for key, value in entry.items() if key not in (_NESTED, *_PARTS)} | moments


def _values(codes: Any, table: Any, largest: Any, where: str) -> Any:
    """A code picks a fraction of its block's largest value from the table."""
    if getattr(codes, "dtype", None) != torch.uint8:
        return codes
    if isinstance(table, torch.Tensor) and isinstance(largest, torch.Tensor) and table.shape == (256,):
        count = codes.numel()
        for block in _BLOCKS:
            if largest.shape == (-(-count // block),):
                scales = largest.float().repeat_interleave(block)[:count]
                return table.float()[codes.flatten().int()].mul_(scales).view(codes.shape)
    raise FormatError(f"{where} has 8-bit codes without their qmap and an absmax for each block of 256")


class Peer:
    """For a user's rule, even under one of these names, it knows nothing."""

    def __init__(self, rule: Signature, built_in: bool) -> None:
        self._rule, self._name = rule, rule.name if built_in else ""
        self.fixed, self._grouped = _FIXED.get(self._name, {}), _GROUPED.get(self._name, {})
        self.logs = self._name == "prodigy"  # programs read its groups after each step

    def check(self, group: Mapping[str, Any]) -> None:
        for name, value in self.fixed.items():
            if group.get(name, value) != value:
                remedy = "; give shard_group, or DTensors" if name == "fsdp_in_use" else ""
                raise InvalidValueError(f"{name}={group[name]!r} is not supported by {self._name}{remedy}")

    def start(self, group: dict[str, Any]) -> None:
        """Give a new group all of its keys, since torch.distributed.checkpoint loads only those."""
        first = {"d": group.get("d0"), "d_max": group.get("d0"), "k": 0, "lr_max": -1.0}
        keys = {name: first.get(name, 0.0) for name in self._grouped} | (
            {MODE: True} if self._rule.swaps else {}
        )
        group.update(keys | group)

    def show(self, group: dict[str, Any], parameter: Parameter) -> None:
        """Copy the scalars of one of its parameters into a group."""
        if self._grouped and (clock := parameter.read_clock())[Clock.STEP]:
            for key, name in self._grouped.items():
                value = clock[Clock.STEP if name == "step" else parameter.first_layout.scalar_word(name)]
                group[key] = int(value) if key == "k" else float(value)

    def log(self, groups: Sequence[dict[str, Any]], shared: Mapping[str, float]) -> None:
        """Copy the scalars of the whole optimizer into every group, even one that has had no gradient."""
        for group in groups if shared.get("d") else ():  # it is 0 until a step has been taken
            group.update(shared, k=int(shared["k"]))

    def entry(self, saved: Any, group: Mapping[str, Any], tensor: torch.Tensor) -> Any:
        """A checkpoint's entry for `tensor`, in our form if it was in theirs."""
        if not isinstance(saved, Mapping) or all(value is None for value in saved.values()):
            return saved
        grouped = self._grouped | ({MODE: MODE} if self._rule.swaps else {})
        entry = {name: float(group[key]) for key, name in grouped.items() if key in group} | dict(saved)
        if self._name == "lars":  # timm's does not count, and has a buffer once it has stepped
            entry.setdefault("step", 1)
        name = _ABSENT_AT_ZERO.get(self._name)
        if name and group["betas"][0] == 0 and entry.get(name) is None and f"{name}_8bit" not in entry:
            entry[name] = torch.zeros_like(tensor)
        if (
            self._name == "prodigy" and "d" not in saved
        ):  # theirs are flat, and weights of zero are one number
            for name in ("s", "p0"):
                if isinstance(flat := entry.get(name), torch.Tensor) and flat.numel() in (1, tensor.numel()):
                    entry[name] = flat.reshape(-1).expand(tensor.numel()).reshape(tensor.shape)
        return entry
