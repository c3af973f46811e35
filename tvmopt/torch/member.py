"""Ties a torch parameter to the runtime's `Parameter`, and shows that one's buffers as tensors."""

import functools
import operator
from collections.abc import Hashable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ..runtime.abi.job import Clock
from ..runtime.abi.spec import LOW, MASTER, Slot, StoredState
from ..runtime.arrays.views import CPU, DeviceId
from ..runtime.devices.base import Buffer, KernelSource
from ..runtime.devices.host import bytes_of
from ..runtime.errors import FormatError, InvalidTypeError, InvalidValueError
from ..runtime.state import state_dict
from ..runtime.state.parameter import Parameter
from ..runtime.step.settings import on_host, presence, switched_on
from .coded import CODES, RowScales, check_paired, decoded, pair, unpacked
from .foreign import dequantised, translated
from .options import Options
from .shards import Sharding, local_part, resharding_error
from .watched import Entry, contents

# Rules for which torch lists no "step". Only random bits would depend on it.
_UNCOUNTED = ("sgd", "muon", "normuon")


def awaits_memory(tensor: torch.Tensor) -> bool:
    """Whether it is a lazy module's, or on the meta device."""
    return torch.nn.parameter.is_lazy(tensor) or tensor.is_meta


def check_unwrapped(value: Any, label: str) -> None:
    """A subclass that handles operators itself, as quantised weights do, keeps its numbers elsewhere."""
    kind = type(local_part(value))
    if issubclass(kind, torch.Tensor) and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        try:
            local_part(value).untyped_storage().data_ptr()
        except RuntimeError:
            raise InvalidTypeError(
                f"{label} is a {kind.__qualname__}, a wrapper around other tensors; expected a plain "
                "tensor or a DTensor"
            ) from None


def _as_pairs(value: Any) -> Any:
    """Complex numbers as two real ones each, which is how torch's optimizers treat them."""
    if not (isinstance(value, torch.Tensor) and value.is_complex()):
        return value
    if value.is_sparse:
        pairs = _as_pairs(value._values())
        return torch.sparse_coo_tensor(value._indices(), pairs, (*value.shape, 2), check_invariants=False)
    return torch.view_as_real(value.detach().resolve_conj())


def _tensor_over(buffer: Buffer, device: DeviceId, dtype: str, offset: int, nbytes: int) -> torch.Tensor:
    """A flat tensor that shares a buffer's memory, and keeps it alive."""
    kind, place = getattr(torch, dtype), "cpu" if device == CPU else f"cuda:{device[1]}"
    if not nbytes:
        return torch.empty(0, dtype=kind, device=place)
    if device == CPU:
        return torch.from_numpy(bytes_of(buffer)[offset : offset + nbytes]).view(kind)
    interface = {"version": 2, "typestr": "|u1", "shape": (nbytes,), "data": (buffer.address + offset, False)}
    memory = SimpleNamespace(__cuda_array_interface__=interface, buffer=buffer)
    return torch.as_tensor(memory, device=place).view(kind)


class Member:
    """A parameter that has state. A change of format, dtype or device makes a new member from the entry."""

    def __init__(self, source: KernelSource, tensor: torch.Tensor, key: Hashable, options: Options) -> None:
        self.tensor, self._variant = tensor, options.variant
        check_unwrapped(tensor, f"parameter {key!r}")
        self.sharding = Sharding.of(tensor, f"parameter {key!r}")
        self._complex = tensor.is_complex()
        if self._complex and (self.sharding or tensor.is_conj()):
            kind = "a complex DTensor" if self.sharding else "a lazily conjugated view"
            raise InvalidTypeError(f"parameter {key!r} is {kind}, expected a plain complex tensor")
        # Whether the kernels get other tensors than the user's, whose replacement they would not notice.
        self.indirect = self._complex or self.sharding is not None
        weight = _as_pairs(local_part(tensor))
        present = switched_on(presence(source.signature, options.values), 0)
        storage, switches = options.variant.storage, options.variant.switches
        values = on_host(options.values)[0]
        self.parameter = Parameter(source, key, weight, storage, switches, present, values, 0)
        rule, label = source.signature.name, self.parameter.label
        if self._complex and self.parameter.first_layout.by_row:
            raise InvalidValueError(f"{rule} works on rows of real numbers, but {label} is complex")
        noisy = storage.state != "float32" or self.parameter.weights == "stochastic"
        # Listing it on request is an edit, which would take the state from under a graph.
        self._lists_count = noisy or options.variant.capturable or rule not in _UNCOUNTED
        if self.sharding:
            self.sharding.check(self.parameter.first_layout, label)
        self._form = self._form_now()
        self._numbers = {"step": Clock.STEP} | {
            name: Clock.SCALARS + i for i, (name, _) in enumerate(self.parameter.first_layout.scalars)
        }
        self._viewed: object = None  # what `_shown` views
        self._shown: dict[str, torch.Tensor] = {}
        self.addresses: list[tuple[torch.Tensor, int]] = []  # of the shown tensors
        self._taken: set[str] = set()  # the entry's keys that are ours

    def _form_now(self) -> tuple[Any, ...]:
        weight = local_part(self.tensor)
        memory = (weight.data_ptr(), weight.stride()) if self._complex else ()
        return id(weight), weight.dtype, weight.shape, weight.device, memory

    @property
    def fits(self) -> bool:
        return self._form == self._form_now()

    @property
    def attached(self) -> bool:
        """False once `.data =`, `set_` or `share_memory_` has given a shown tensor other memory."""
        return all(tensor.data_ptr() == address for tensor, address in self.addresses)

    def stands_for(self, entry: Mapping[str, Any], options: Options) -> bool:
        """Whether nobody has replaced a state, the parameter's form or its options."""
        return (
            options.variant == self._variant
            and self.fits
            and self.attached
            and self._own_keys(entry).keys() == self._shown.keys()
            and all(entry[name] is tensor for name, tensor in self._shown.items())
        )

    def _own_keys(self, entry: Mapping[str, Any]) -> dict[str, str]:
        """The runtime's name for each key of an entry, but for those that other libraries keep there."""
        arrays = {str(key).removesuffix(CODES) for key in entry.keys() - self._numbers}
        states = state_dict.known_states(self.parameter, arrays)
        scales = [state.scale for state in states.values()]
        names = {name: name for name in (*self._numbers, *states, *scales, LOW, MASTER)}
        names |= {name + CODES: name for name in states}
        return {key: names[key] for key in entry if key in names}

    def load(self, entry: Mapping[str, Any], checkpoint: bool, replaced: "Member | None" = None) -> None:
        """Copy in the states of an entry, which may be an edited one of `replaced`."""
        parameter, rule, as_given = self.parameter, self.parameter.source.signature.name, entry
        entry = translated(rule, unpacked(entry), parameter.label)
        names = self._own_keys(entry)
        self._taken = set(names) | (as_given.keys() - entry.keys())
        self._lists_count |= "step" in entry
        states = state_dict.known_states(parameter, names.values())
        given = {key: entry[key] for key in names}
        by_row = any(getattr(given.get(state.scale), "ndim", 0) == 2 for state in states.values())
        for name, state in states.items():
            if not checkpoint and name in given and name + CODES in given:  # the user has assigned values
                del given[name + CODES]
                given.pop(state.scale, None)
            if name + CODES in given:
                check_paired(state, given, replaced._views() if replaced else {}, parameter.label)
        given = {key: value for key, value in given.items() if value is not None}
        for first, second in (LOW, MASTER), *((name, name + CODES) for name in states):
            if first in given and second in given:
                # set_state_dict merges a full checkpoint into the optimizer's own state dict.
                raise FormatError(
                    f"the state of {parameter.label} has both {first!r} and {second!r}, expected one; to "
                    "change formats through set_state_dict, pass export_float32=True to both optimizers"
                )
        scales, own = {state.scale for state in states.values()}, {}
        with torch.no_grad():
            for key, value in given.items():
                part = self._local_scales(value) if key in scales else dequantised(self.local(value))
                check_unwrapped(part, f"{key} of {parameter.label}")
                own[names[key]] = part
        if not checkpoint and own.keys() <= {LOW, MASTER}:  # torch's keys are gone, so it starts afresh
            if not own:
                return
            fresh = state_dict.export(parameter, float32=False)
            own |= {name: value for name, value in fresh.items() if name not in (LOW, MASTER)}
        elif all(value is None for value in entry.values()):
            return
        if rule in _UNCOUNTED:  # torch has a buffer once it has stepped
            own.setdefault("step", replaced.parameter.read_clock()[Clock.STEP] if replaced else 1)
        own = _with_usable_hidden_bits(own, parameter.shape)
        where = "" if checkpoint else parameter.label
        state_dict.prepare_import(parameter, own, where, by_row and not (checkpoint or self.sharding))()

    def succeed(self, earlier: "Member") -> None:
        """Take over the tensors that `earlier` has shown, since the user may hold them."""
        self._shown = earlier._shown
        new, old = self.parameter, earlier.parameter
        if old.weights and (new.weights, new.shape, new.dtype) == (old.weights, old.shape, old.dtype):
            new.carried = old.carried

    def local(self, value: Any) -> Any:
        """A gradient or state as the kernels take it."""
        if self.sharding:
            return self.sharding.local(value)
        return _as_pairs(value) if self._complex else value

    def _local_scales(self, value: Any) -> Any:
        parameter = self.parameter
        if self.sharding:
            shape = parameter.slot_shape("block", parameter.by_row)
            value = self.sharding.local_scales(value, shape, parameter.label)
        if getattr(value, "ndim", 0) > max(2, parameter.by_row + 1):
            raise resharding_error(parameter.label)
        return value

    def show(self, entry: Entry) -> None:
        """Put views of the buffers in `entry`, unless they are there."""
        parameter = self.parameter
        viewed = parameter.buffers, list(parameter.carried)
        if viewed == self._viewed:
            return
        present, shown = contents(entry), self._views()
        for name, view in shown.items():
            held = self._shown.get(name)
            if held is not None and held is present.get(name) and type(held) is type(view) is torch.Tensor:
                held.data = view
                shown[name] = held
        entry.count, entry.lists_count = shown["step"], self._lists_count
        entry.copies_count = not self._variant.capturable
        if not self._lists_count:
            del shown["step"]
        for name in self._taken - shown.keys():
            dict.pop(entry, name, None)
        dict.update(entry, shown)
        coded = self._paired(shown)
        entry.decoders = {s.name: functools.partial(decoded, s, self._spread, parameter.label) for s in coded}
        self._viewed, self._shown, self._taken = viewed, shown, set(shown)
        self.addresses = [(part, part.data_ptr()) for part in map(local_part, shown.values())]

    def _paired(self, views: Mapping[str, torch.Tensor]) -> list[StoredState]:
        """The 8-bit states among `views`, whose scales from now on know their codes."""
        coded = [state for state in self.parameter.states.values() if state.name + CODES in views]
        for state in coded:
            pair(views[state.name + CODES], views[state.scale])
        return coded

    def _views(self) -> dict[str, torch.Tensor]:
        parameter = self.parameter
        with torch.inference_mode(False):
            views = {
                name: _tensor_over(parameter.clock, parameter.device_id, "float64", 8 * word, 8).view(())
                for name, word in self._numbers.items()
            }
            for slot in parameter.slots:
                coded = slot.dtype == "uint8" and slot.per == "element"
                views[slot.name + CODES * coded] = self._spread(self._view(slot), slot.per)
            for name, array in parameter.carried.items() if parameter.weights is None else ():
                views[name] = self._spread(torch.from_numpy(array))
        return views

    def _view(self, slot: Slot) -> torch.Tensor:
        parameter, buffer = self.parameter, self.parameter.buffers[slot.name]
        flat = _tensor_over(buffer, parameter.device_id, slot.dtype, 0, buffer.nbytes)
        if slot.per != "element":
            return flat.view(parameter.slot_shape(slot.per, parameter.by_row))
        stored = flat.view([parameter.shape[axis] for axis in parameter.order])
        return stored.permute(np.argsort(parameter.order).tolist())

    def _spread(self, part: torch.Tensor, per: str = "element") -> torch.Tensor:
        """Undoes `local`. Narrow formats have no complex dtype, and stay pairs."""
        if self._complex and per == "element" and part.dtype in (torch.float32, torch.float64):
            return torch.view_as_complex(part)
        return self.sharding.spread(part, per) if self.sharding and per != "block" else part

    def exported(self, entry: Entry, float32: bool) -> dict[str, Any]:
        """The entry of a state dict. As in torch, it shares the state's memory where it can.

        The views are new ones, so sending them to another process does not move the optimizer's own.
        """
        self.parameter.read_clock()  # torch's own reads would not wait for a step on another stream
        parameter, own, saved = self.parameter, self._views(), entry.saved()
        parameter.convert_carried()
        own |= {name: own[name].cpu() for name in self._numbers}
        own["step"] = saved.get("step", own["step"])
        kept = {*self._numbers, *(slot.name for slot in parameter.slots_for(parameter.started_states()))}
        kept.update(parameter.carried)
        own = {name: view for name, view in own.items() if name in kept or name.removesuffix(CODES) in kept}
        scales = [slot.name for slot in parameter.slots if slot.per == "block" and slot.name in own]
        if float32:
            own = {name: own[name].clone() for name in self._numbers}
            for name, array in state_dict.export(parameter, float32=True).items():
                if name not in own:
                    per_row = name in parameter.states and parameter.states[name].per_row
                    part = torch.from_numpy(np.asarray(array)).to(parameter.weight.device)
                    own[name] = self._spread(part, "row" if per_row else "element")
        elif self.sharding and self.sharding.cuts and scales:
            own = {name: value.clone() for name, value in own.items()}  # codes must stay with their scales
            own |= {name: self.sharding.spread_scales(own[name], parameter.by_row) for name in scales}
        else:
            if parameter.by_row != parameter.first_layout.by_row:
                own |= {name: own[name].as_subclass(RowScales) for name in scales}
            self._paired(own)
        if LOW in own:
            # Neither gloo nor NCCL gathers int16.
            own[LOW] = self._spread(local_part(own[LOW]).unsqueeze(-1).view(torch.uint8), "byte")
        if "step" not in saved:
            del own["step"]
        return own | {name: value for name, value in saved.items() if name not in self._shown}


def _with_usable_hidden_bits(states: dict[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
    """torch's loading casts hidden bits to the weight's dtype, and its steps then leave them behind.

    Code that resizes a weight does not know of them.
    """
    low, master = states.get(LOW), states.get(MASTER)
    if isinstance(low, torch.Tensor) and low.is_floating_point():
        del states[LOW]
    elif isinstance(low, torch.Tensor) and low.dtype == torch.uint8 and low.shape[-1:] == (2,):
        states[LOW] = low.clone(memory_format=torch.contiguous_format).view(torch.int16).squeeze(-1)
    if isinstance(master, torch.Tensor) and master.dtype != torch.float32:
        del states[MASTER]
    for name in (LOW, MASTER):
        bits = states.get(name)
        if isinstance(bits, torch.Tensor) and bits.shape != shape:
            states[name] = bits.new_zeros(shape)
            # A weight grows at its ends, as a rule. What was cut from one can't be told.
            if bits.ndim == len(shape) and all(map(operator.le, bits.shape, shape)):
                states[name][tuple(map(slice, bits.shape))] = bits
    return states


def checked_entry(entry: Any, key: Hashable) -> dict[str, Any]:
    if entry is not None and not isinstance(entry, Mapping):
        raise FormatError(f"the state of parameter {key!r} is a {type(entry).__name__}, expected a dict")
    return contents(entry or {})
