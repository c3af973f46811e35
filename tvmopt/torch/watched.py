"""The dicts behind `optimizer.state`. They report their use, so that a step need not look for edits."""

import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .coded import CODES
from .shards import local_part

_EDITS = ("__setitem__", "__delitem__", "__ior__", "clear", "pop", "popitem", "setdefault", "update")
# With its own __iter__, a dict is copied through __getitem__.
_READS = ("__getitem__", "__iter__", "items", "values")


@dataclass
class Watch:
    showing: object = None  # the roster whose states the entries show, until one is edited
    lent: bool = False  # whether someone may hold a state tensor, and so give it other memory
    copying: dict[int, "Entry"] = field(default_factory=dict)  # those that have lent a decoded copy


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
    return tensor.shape, zlib.crc32(local_part(tensor).float().numpy(force=True).ravel().data)


class _ReportingDict(dict[str, Any]):
    watch: Watch


class Entry(_ReportingDict):
    """The state of the parameter `owner`. A copy is a plain dict.

    An 8-bit state is listed as codes and scales. Under its own name it gives a decoded copy, which counts as
    assigned once it has been edited.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Libraries rebuild containers as type(x)(items), so this takes what dict takes.
        super().__init__(*args, **kwargs)
        self.watch, self.owner = Watch(), None
        self.decoders: dict[str, Callable[[Mapping[str, Any]], torch.Tensor]] = {}
        self._copies: dict[str, tuple[torch.Tensor, object]] = {}

    def _has_codes(self, name: Any) -> bool:
        return name in self.decoders and super().__contains__(name + CODES)

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self._has_codes(name)

    def __missing__(self, name: str) -> torch.Tensor:
        if not self._has_codes(name):
            raise KeyError(name)
        present = contents(self)
        return present[name] if name in present else self._lend(name, self._copies.get(name, [None])[0])

    def __delitem__(self, name: str) -> None:
        if self._has_codes(name):
            super().pop(name, None)
            super().pop(f"{name}_scale", None)
            name += CODES
        super().__delitem__(name)

    def pop(self, name: str, *default: Any) -> Any:  # type: ignore[override]
        if not self._has_codes(name):
            return super().pop(name, *default)
        value = self[name]
        del self[name]
        return value

    get, setdefault = Mapping.get, MutableMapping.setdefault  # type: ignore[assignment]

    def _lend(self, name: str, held: torch.Tensor | None) -> torch.Tensor:
        copy = self.decoders[name](dict(dict.items(self)))
        if held is not None and held.shape == copy.shape:
            local_part(held).detach().copy_(local_part(copy))
            copy = held
        self._copies[name], self.watch.copying[id(self)] = (copy, _checksum(copy)), self
        return copy

    def take_edits(self) -> None:
        """Assign the decoded copies that have changed."""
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
        for name, copy in copies.items():
            if (held := copy()) is not None and self._has_codes(name):
                self._lend(name, held)

    def __reduce__(self) -> tuple[Any, ...]:
        self.watch.lent = True
        return dict, (), None, None, iter(contents(self).items())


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

    def copying(self, key: Any = None) -> list[Entry]:
        """The entries that have lent a decoded copy: all, or that of `key`."""
        found = self.watch.copying
        if key is None:
            return list(found.values())
        return [self[key]] if id(self.get(key)) in found else []

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())


for _name in (*_EDITS, *_READS):
    setattr(_ReportingDict, _name, _reporting(_name, lends=True))
for _name in _EDITS:
    setattr(StateTable, _name, _reporting(_name, lends=False))
