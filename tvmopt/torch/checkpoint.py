"""Matches a state dict to an optimizer's parameter groups."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..runtime.abi.signature import Signature
from ..runtime.errors import FormatError
from ..runtime.step.settings import on_gpu
from .foreign import is_bitsandbytes
from .options import GROUP_DEFAULTS, IMPLIED, STORAGE_DEFAULTS, TORCH_DEFAULTS

Group = dict[str, Any]


def merged_entries(saved: Mapping[Any, Any]) -> dict[Any, Any]:
    """torch.distributed.checkpoint leaves what it has unpickled for parameter 0 under the key "0"."""
    state = dict(saved)
    for key, entry in saved.items():
        if isinstance(key, int) and isinstance(entry, Mapping) and isinstance(saved.get(str(key)), Mapping):
            state[key] = _overlaid(entry, state.pop(str(key)))
    return state


def _overlaid(old: Any, new: Any) -> Any:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {**old, **{name: _overlaid(old.get(name), value) for name, value in new.items()}}
    return new


def merged_groups(rule: Signature, groups: Sequence[Group], state_dict: Any) -> list[Group]:
    """The saved groups, with the optimizer's own storage formats and any options that they lack."""
    if not isinstance(state_dict.get("state"), Mapping) or not isinstance(
        state_dict.get("param_groups"), list | tuple
    ):
        raise FormatError(
            "the checkpoint lacks 'state' or 'param_groups', expected what state_dict() returns"
        )
    saved_groups = state_dict["param_groups"]
    if len(saved_groups) != len(groups):
        raise FormatError(f"the checkpoint has {len(saved_groups)} parameter groups, expected {len(groups)}")
    # Checkpoints of older torch releases lack flags such as maximize, but never a number.
    numbers = [name for name, option in rule.options.items() if not isinstance(option.default, bool)]
    implied = IMPLIED.get(rule.name, {})
    if rule.name == "adam" and any(map(is_bitsandbytes, state_dict["state"].values())):
        implied = {"decoupled_weight_decay": True}  # its Adam is AdamW
    merged = []
    for number, (group, saved) in enumerate(zip(groups, saved_groups, strict=True)):
        where = f"group {number} of the checkpoint"
        for name in ("params", *numbers):
            if not isinstance(saved, Mapping) or name not in saved:
                raise FormatError(f"{where} has no {name!r}, so it is not for {rule.name}")
        if len(saved["params"]) != len(group["params"]):
            raise FormatError(
                f"{where} has {len(saved['params'])} parameters, expected {len(group['params'])}"
            )
        absent = {name: group[name] for name in (*rule.options, *GROUP_DEFAULTS) if name in group}
        kept = {name: group[name] for name in (*STORAGE_DEFAULTS, *TORCH_DEFAULTS) if name in group}
        merged.append({**absent, **saved, **kept, **implied})
    return merged


def keep_rates_on_gpu(earlier: Sequence[Group], loaded: Sequence[Group]) -> None:
    """Write each loaded `lr` to the group's earlier tensor, since a graph would freeze one on the host."""
    written: dict[int, float] = {}
    for old, new in zip(earlier, loaded, strict=True):
        if old.get("capturable") and isinstance(rate := old.get("lr"), Tensor) and on_gpu("lr", rate):
            value = float(new["lr"])
            if written.setdefault(id(rate), value) != value:  # the groups shared one, but now differ
                rate = rate.detach().clone()
            rate.detach().fill_(value)
            new["lr"] = rate
