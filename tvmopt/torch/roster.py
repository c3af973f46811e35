"""What an optimizer holds as of its last look at `param_groups` and `state`."""

import operator
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..runtime.devices.base import KernelSource
from ..runtime.errors import InvalidValueError
from ..runtime.state.parameter import random_stream
from .member import Member, awaits_memory, checked_entry
from .options import Options
from .watched import StateTable


@dataclass(eq=False)
class Seat:
    """A parameter's place. As in torch, it gets state with its first gradient."""

    tensor: torch.Tensor
    key: Hashable  # its name, or else its position
    position: int
    group: int
    place: int  # within the group
    member: Member | None = None


class Roster:
    """Making one checks and converts everything, and changes nothing of the optimizer or of `earlier`."""

    def __init__(
        self,
        source: KernelSource,
        groups: Sequence[Mapping[str, Any]],
        state: Mapping[Any, Any],
        earlier: "Roster | None",
        checkpoint: bool = False,
    ) -> None:
        self._source = source
        self.options = [Options(source.signature, group) for group in groups]
        self._tensors = [list(group["params"]) for group in groups]
        self.seats: dict[torch.Tensor, Seat] = {}
        self._addresses: tuple[list[torch.Tensor], list[int]] | None = None
        for number, group in enumerate(groups):
            names = group.get("param_names", ())
            for place, tensor in enumerate(group["params"]):
                key = names[place] if place < len(names) else len(self.seats)
                if tensor in self.seats:
                    raise InvalidValueError(f"parameter {self.seats[tensor].key!r} is listed twice")
                seat = self.seats[tensor] = Seat(tensor, key, len(self.seats), number, place)
                entry = checked_entry(state.get(tensor), key)
                old = earlier.seats.get(tensor) if earlier else None
                before = old.member if old else None
                if before and before.stands_for(entry, self.options[number]):
                    seat.member = before
                elif entry and not awaits_memory(tensor):
                    replaced = before or (earlier._member_at(seat) if earlier else None)
                    seat.member = self._new_member(seat, entry, checkpoint, replaced)
                    if before:
                        seat.member.succeed(before)

    def _member_at(self, seat: Seat) -> Member | None:
        """The member that has the place of another roster's seat."""
        try:
            return self.seats[self._tensors[seat.group][seat.place]].member
        except IndexError:
            return None

    def _new_member(
        self, seat: Seat, entry: Mapping[str, Any], checkpoint: bool, replaced: Member | None = None
    ) -> Member:
        member = Member(self._source, seat.tensor, seat.key, self.options[seat.group])
        member.load(entry, checkpoint, replaced)
        return member

    def wake(self, seat: Seat, state: StateTable) -> None:
        """Give a parameter its first state. The user may have put one in a dict that we don't watch."""
        seat.member = self._new_member(seat, checked_entry(state.get(seat.tensor), seat.key), False)
        self.install_one(seat, state)

    def install(self, state: StateTable) -> None:
        """Point `state` at the members' buffers."""
        for seat in self.seats.values():
            self.install_one(seat, state)

    def install_one(self, seat: Seat, state: StateTable) -> None:
        if not (member := seat.member):
            return
        self._addresses = None
        # Replicas must draw the same random bits, and shards different ones.
        shard = member.sharding.index if member.sharding else 0
        member.parameter.stream = random_stream(self.options[seat.group].seed, seat.position + (shard << 32))
        member.show(state.entry(seat.tensor))

    @property
    def members(self) -> list[Member]:
        return [seat.member for seat in self.seats.values() if seat.member]

    @property
    def attached(self) -> bool:
        """Whether every member is, without a Python call for each."""
        if self._addresses is None:
            pairs = [pair for member in self.members for pair in member.addresses]
            self._addresses = [tensor for tensor, _ in pairs], [address for _, address in pairs]
        tensors, addresses = self._addresses
        return list(map(torch.Tensor.data_ptr, tensors)) == addresses

    def follow(self, groups: Sequence[Mapping[str, Any]]) -> bool:
        """Take up new hyperparameters. False if anything else in the groups has changed."""
        return len(groups) == len(self.options) and all(
            len(group["params"]) == len(tensors)
            and all(map(operator.is_, group["params"], tensors))
            and options.follow(group)
            for group, tensors, options in zip(groups, self._tensors, self.options, strict=True)
        )

    def follow_one(self, groups: Sequence[Mapping[str, Any]], tensor: Any) -> bool:
        """The same for one parameter and its group."""
        seat = self.seats.get(tensor) if isinstance(tensor, torch.Tensor) else None
        if not seat or len(groups) != len(self.options):
            return False
        if seat.member and not (seat.member.fits and seat.member.attached):
            return False
        group = groups[seat.group]
        listed = seat.place < len(group["params"]) and group["params"][seat.place] is tensor
        return listed and self.options[seat.group].follow(group)
