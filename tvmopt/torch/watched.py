"""The dicts behind `optimizer.state`. They report their use, so that a step need not look for edits."""

import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..runtime.process.locks import new_lock
from .coded import CODES, SCALES
from .shards import local_part

_EDITS = ("__setitem__", "__delitem__", "__ior__", "clear", "pop", "popitem", "setdefault", "update")
# With its own __iter__, a dict is copied through __getitem__.
_READS = ("__getitem__", "__iter__", "items", "values")
_EXACT = 2**24  # the last count that float32 can tell from the next
_LOCK = new_lock()


def _locked(method: Callable[..., Any]) -> Callable[..., Any]:
    """Another thread may read a count, to log it, while a step renews the copies."""

    def locked(*args: Any) -> Any:
        with _LOCK:
            return method(*args)

    return locked


class Counts:
    """Copies in torch's dtype of the kernels' float64 step counts, each by the id of its count.

    A state dict that the user keeps has one for every parameter, so a step handles them all at once.
    """

    def __init__(self) -> None:
        self.copies: dict[int, torch.Tensor] = {}
        self._counts: dict[int, torch.Tensor] = {}
        self._values: dict[int, float] = {}  # that the copies were given

    @_locked
    def lend(self, count: torch.Tensor) -> torch.Tensor:
        self.take(count)
        key, value = id(count), count.item()
        wide = value > _EXACT or torch.get_default_dtype() == torch.float64
        with torch.inference_mode(False):
            fresh = torch.tensor(value, dtype=torch.float64 if wide else torch.float32, device="cpu")
            self.copies.setdefault(key, fresh).data = fresh
        self._counts[key], self._values[key] = count, value
        return self.copies[key]

    @_locked
    def take(self, count: torch.Tensor) -> None:
        """Write an edit of the copy to the count."""
        key = id(count)
        if key in self.copies and (now := self.copies[key].item()) != self._values[key]:
            count.fill_(now)
            self._values[key] = now

    @_locked
    def take_all(self) -> None:
        if self.copies and self._read() != self._values:
            for count in self._counts.values():
                self.take(count)

    @_locked
    def renew_all(self) -> None:
        """Bring the copies that someone still holds up to date, and forget the others."""
        if not self.copies:
            return
        weak = list(map(weakref.ref, self.copies.values()))
        self.copies = {}
        self.copies = {
            key: x for key, ref in zip(self._counts, weak, strict=True) if (x := ref()) is not None
        }
        self._counts = {key: self._counts[key] for key in self.copies}
        if self.copies:
            torch._foreach_copy_(list(self.copies.values()), list(self._counts.values()))
        self._values = self._read()
        for key in [key for key, value in self._values.items() if value >= _EXACT]:
            self.lend(self._counts[key])

    def _read(self) -> dict[int, float]:
        return dict(zip(self.copies, map(torch.Tensor.item, self.copies.values()), strict=True))


@dataclass
class Watch:
    showing: object = None  # the roster whose states the entries show, until one is edited
    lent: bool = False  # whether someone may hold a state tensor, and so give it other memory
    copying: dict[int, "Entry"] = field(default_factory=dict)  # those that have lent a decoded copy
    counts: Counts = field(default_factory=Counts)


def _reporting(name: str, lends: bool) -> Callable[..., Any]:
    method, edits = getattr(dict, name), name in _EDITS

    def use(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.watch.lent |= lends
        if edits:
            self.watch.showing = None
        return method(self, *args, **kwargs)

    return use


def contents(entry: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of an entry that does not count as a use of it."""
    if not isinstance(entry, Entry):
        return dict(entry)
    entry.take_edits()
    return dict(dict.items(entry))


def _checksum(tensor: torch.Tensor) -> tuple[Any, ...]:
    values = local_part(tensor).to(torch.promote_types(tensor.dtype, torch.float32))  # NumPy has no bfloat16
    return tensor.shape, zlib.crc32(values.numpy(force=True).ravel().data)


class _ReportingDict(dict[str, Any]):
    watch: Watch


class Entry(_ReportingDict):
    """The state of the parameter `owner`. A copy is a plain dict.

    An 8-bit state is listed as codes and scales. Under its own name it gives a decoded copy, which counts as
    assigned once it has been edited. The kernels count steps in float64, so "step" gives a copy too.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Libraries rebuild containers as type(x)(items), so this takes what dict takes.
        super().__init__(*args, **kwargs)
        self.watch, self.owner = Watch(), None
        self.decoders: dict[str, Callable[[Mapping[str, Any]], torch.Tensor]] = {}
        self._copies: dict[str, tuple[torch.Tensor, object]] = {}
        self.count: torch.Tensor | None = None  # a view of the kernels' own
        self.lists_count = True  # or else it is listed once someone asks for it
        self.copies_count = True  # a copy would miss a graph's replays, and make steps wait

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        is_count = name == "step" and value is self.count is not None
        return self.watch.counts.lend(value) if is_count and self.copies_count else value

    def _has_codes(self, name: Any) -> bool:
        return name in self.decoders and super().__contains__(name + CODES)

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self._has_codes(name)

    def __missing__(self, name: str) -> torch.Tensor:
        if name == "step" and self.count is not None and not self.lists_count:
            self[name] = self.count
            return self.count
        if not self._has_codes(name):
            raise KeyError(name)
        present = contents(self)
        return present[name] if name in present else self._lend(name, self._copies.get(name, [None])[0])

    def __delitem__(self, name: str) -> None:
        if self._has_codes(name):
            super().pop(name, None)
            super().pop(name + SCALES, None)
            name += CODES
        super().__delitem__(name)

    def pop(self, name: str, *default: Any) -> Any:  # type: ignore[override]
        if name not in self:
            return super().pop(name, *default)
        value = self[name]
        del self[name]
        return value

    get, setdefault = Mapping.get, MutableMapping.setdefault  # type: ignore[assignment]
    items, values = Mapping.items, Mapping.values  # type: ignore[assignment]

    def saved(self) -> dict[str, Any]:
        """What a checkpoint needs. Without a count it would be taken to have stepped."""
        present = contents(self)
        if self.count is None:
            return present
        count: torch.Tensor = self.count
        if not (self.lists_count or count):
            present.setdefault("step", count)
        if present.get("step") is count:
            # Keeping a copy of a GPU's count up to date would make every step wait.
            present["step"] = (self.watch.counts if count.is_cpu else Counts()).lend(count)
        return present

    def _lend(self, name: str, held: torch.Tensor | None) -> torch.Tensor:
        copy = self.decoders[name](dict(dict.items(self)))
        if held is not None and held.shape == copy.shape:
            local_part(held).detach().copy_(local_part(copy))
            copy = held
        self._copies[name], self.watch.copying[id(self)] = (copy, _checksum(copy)), self
        return copy

    def take_edits(self) -> None:
        """Assign the copies that have changed."""
        if self.count is not None and (copy := self.watch.counts.copies.get(id(self.count))) is not None:
            self.watch.counts.take(self.count)
            if dict.get(self, "step") is copy:  # put back, so the state need not be made anew
                dict.__setitem__(self, "step", self.count)
        for name, (copy, checksum) in list(self._copies.items()):
            if not self._has_codes(name) or dict.get(self, name, copy) is not copy:
                del self._copies[name]
            elif (now := _checksum(copy)) != checksum:
                self[name], self._copies[name] = copy, (copy, now)

    def renew_copies(self) -> None:
        """After a step: bring the copies that someone still holds up to date, and free the others."""
        copies = {name: weakref.ref(copy) for name, (copy, _) in self._copies.items()}
        self._copies = {}
        self.watch.copying.pop(id(self), None)
        if self.count is not None and id(self.count) in self.watch.counts.copies:
            self.watch.counts.lend(self.count)
        for name, copy in copies.items():
            if (held := copy()) is not None and self._has_codes(name):
                self._lend(name, held)

    def __reduce__(self) -> tuple[Any, ...]:
        self.watch.lent = True
        return dict, (), None, None, iter(self.saved().items())


class StateTable(defaultdict[Any, Any]):
    """Entries by parameter. A copy is a plain defaultdict."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.watch = Watch()

    def __missing__(self, key: Any) -> Entry:
        return self.entry(key)

    def entry(self, key: Any) -> Entry:
        """The entry of `key`, which from now on reports its use. This is not itself an edit."""
        found = self.get(key)
        if isinstance(found, Entry) and found.owner is key and found.watch is self.watch:
            return found
        entry = Entry(contents(found or {}))
        entry.watch, entry.owner = self.watch, key
        dict.__setitem__(self, key, entry)
        return entry

    def take_edits(self, key: Any = None) -> None:
        """Before a step of all parameters, or of `key`."""
        if key is None:
            self.watch.counts.take_all()
        for entry in self._copying(key):
            entry.take_edits()

    def renew_copies(self, key: Any = None) -> None:
        """After such a step."""
        if key is None:
            self.watch.counts.renew_all()
        for entry in self._copying(key):
            entry.renew_copies()

    def _copying(self, key: Any) -> list[Entry]:
        if key is None:
            return list(self.watch.copying.values())
        return [entry] if isinstance(entry := self.get(key), Entry) else []

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())


for _name in (*_EDITS, *_READS):
    setattr(_ReportingDict, _name, _reporting(_name, lends=True))
for _name in _EDITS:
    setattr(StateTable, _name, _reporting(_name, lends=False))
