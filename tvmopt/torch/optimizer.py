"""The base of the optimizer classes."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import torch
from torch.optim.optimizer import ParamsT

from ..rules import Rule
from ..runtime.abi.options import MOST_THREADS, parse_integer
from ..runtime.abi.signature import Signature, parse_flag
from ..runtime.abi.spec import MODE, weight_format
from ..runtime.bundles.bundle import Bundle, BundledRule
from ..runtime.devices.base import KernelSource
from ..runtime.devices.cuda.streams import uncapturable
from ..runtime.errors import Error, FormatError, InvalidTypeError, InvalidValueError
from ..runtime.process.cpus import default_threads
from ..runtime.process.locks import give_way, new_lock
from ..runtime.process.signals import Uninterrupted
from ..runtime.state.parameter import Parameter
from ..runtime.step.swap import not_training
from .checkpoint import keep_rates_on_gpu, merged_entries, merged_groups
from .coded import has_codes
from .foreign import Peer
from .member import awaits_memory, check_unwrapped
from .options import GROUP_DEFAULTS, IMPLIED, OPTIMIZER_DEFAULTS, Defaults, Options, plain, usual_options
from .roster import Roster
from .scaling import has_float16_gradients, report_skip
from .shards import zero_redundancy_group
from .stepper import Stepper, gradient_of
from .watched import StateTable, contents


def opened(bundle: str | os.PathLike[str] | Bundle) -> Bundle:
    return bundle if isinstance(bundle, Bundle) else Bundle(bundle)


class Optimizer(torch.optim.Optimizer):
    """The base of every class in `tvmopt.torch`. Beside its rule's hyperparameters, each class takes:

    For all groups or for one:
        weights: how 16-bit weights are rounded: "split", "master", "stochastic" or "nearest".
        state: "float32", "bfloat16", "float16" or "8bit".
        duplicates: what a repeated row of a sparse gradient means: "sum" or "sequential".
        max_grad_norm: clip by the norm over all of the optimizer's gradients.
        skip_nonfinite: skip a step in which any gradient is NaN or infinite.
        seed: for stochastic rounding.
        foreach, fused: accepted; every step is fused.
        capturable: let a CUDA graph capture steps, which then leave a tensor `lr` on the GPU.
        differentiable: must be False.

    For the whole optimizer:
        bundle: a folder from `tvmopt build`, to run without a compiler.
        threads: CPU threads; by default torch's count.
        shard_group: the process group that holds the rest of the model, for the gradient norm.
            DTensor parameters and ZeroRedundancyOptimizer don't need it.
        export_float32: make `state_dict()` give decoded copies, for libraries that call it.
    """

    _signature: ClassVar[Signature]
    _origin: ClassVar[Rule | Bundle]
    _peer: ClassVar[Peer]
    _twin: ClassVar[type | None] = None  # torch's class for the same rule, a base only for `isinstance`

    export_float32: bool = False
    """What `state_dict()` does by default, for libraries that call it."""

    def __init__(self, params: ParamsT, options: Mapping[str, Any]) -> None:
        if type(self) is Optimizer:
            raise InvalidTypeError("Optimizer is a base class; use one such as AdamW, or optimizer_class()")
        bundle, threads, shard_group, export_float32 = map(options.get, OPTIMIZER_DEFAULTS)
        if export_float32 is not None and parse_flag("export_float32", export_float32):
            self.export_float32 = True
        self._threads = None if threads is None else parse_integer("threads", threads, 1, MOST_THREADS)
        if shard_group is not None and not isinstance(shard_group, torch.distributed.ProcessGroup):
            raise InvalidTypeError(f"shard_group is {shard_group!r}, expected a ProcessGroup")
        self._partitioned = (partitions := zero_redundancy_group()) is not None
        self._shard_group = partitions if shard_group is None else shard_group
        self._bundle = None if bundle is None else opened(bundle)
        self._start()
        own = {name: value for name, value in options.items() if name not in OPTIMIZER_DEFAULTS}
        defaults = {name: plain(value, keep_live=True) for name, value in own.items()}
        Options(self._source.signature, defaults, new=True)
        self._past_twin().__init__(params, Defaults.of(defaults, self._signature, self._twin))
        self.state = self._table

    def _past_twin(self) -> Any:
        """`super()`, but for the twin and its own bases, which would set up state of their own."""
        skipped = self._twin.__mro__ if self._twin else (Optimizer, torch.optim.Optimizer)
        return super(skipped[skipped.index(torch.optim.Optimizer) - 1], self)

    @property
    def share_memory(self) -> NoReturn:
        """Hides the method of torch's Adagrad."""
        raise AttributeError("share_memory is not supported: state can't be shared between processes")

    def _start(self) -> None:
        """Set up what neither a copy nor a checkpoint carries."""
        self._source = self._kernel_source()
        self._table = StateTable(dict)
        self._roster: Roster | None = None
        self._steppers: dict[torch.Tensor | None, Stepper] = {}  # None for the one over all parameters
        self._last: Stepper | None = None
        self._captured: set[Stepper] = set()  # a graph may replay their steps at any time
        self._stepped: object = True
        self._epoch = Parameter.epoch
        self._lock = new_lock()

    def _kernel_source(self) -> KernelSource:
        origin = self._bundle or self._origin
        if isinstance(origin, Rule):
            from ..builder.cache import OnDemand

            return OnDemand(origin)
        source = BundledRule(origin, self._signature)
        if list(source.signature.options) != list(self._signature.options):
            raise FormatError(f"{origin.folder} has a rule {self._signature.name} with other options")
        return source

    def __getstate__(self) -> dict[str, Any]:
        for member in self._roster.members if self._roster else ():
            if member.fits:
                member.parameter.convert_carried()
        own = {name: getattr(self, name) for name in ("_threads", "_shard_group", "export_float32")}
        return {**super().__getstate__(), **own, "_bundle": self._bundle and self._bundle.folder}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._past_twin().__setstate__(state)
        if "_bundle" in state:  # a copy; load_state_dict comes here too
            self._bundle = state["_bundle"] and Bundle(state["_bundle"])
            implied = IMPLIED.get(self._signature.name, {})  # older pickles lack them
            self.defaults = Defaults.of(self.defaults | implied, self._signature, self._twin)
            self._start()
            if any(map(has_codes, self.state.values())):
                with contextlib.suppress(Error):  # the first step raises it again
                    self._current()  # only our own entries give the values

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        options = self._all_defaults | param_group
        param_group.update({name: plain(options[name], keep_live=True) for name in self._option_names})
        try:
            self._check_group(self.param_groups[-1])
        except BaseException:
            self.param_groups.pop()
            raise
        self._peer.start(param_group)

    @property
    def _all_defaults(self) -> dict[str, Any]:
        return usual_options(self._signature) | self.defaults

    @property
    def _option_names(self) -> list[str]:
        return [*self._signature.options, *GROUP_DEFAULTS]

    def _check_group(self, group: dict[str, Any]) -> None:
        self._peer.check(group)
        storage = Options(self._source.signature, group, new=True).variant.storage
        whole = self._bundle, self._threads, self._shard_group, self.export_float32
        for (name, unset), own in zip(OPTIMIZER_DEFAULTS.items(), whole, strict=True):
            # ZeroRedundancyOptimizer repeats all of its keywords in each group.
            if group.get(name) not in (None, unset) and own is unset:
                raise InvalidValueError(f"{name} holds for the whole optimizer, so a group can't set it")
        if len(set(group["params"])) != len(group["params"]):
            raise InvalidValueError("a parameter is listed twice in a group, expected each one once")
        if any(tensor.dtype.to_real() == torch.float16 for tensor in group["params"]):
            weight_format("float16", storage.weights)

    @property
    def grad_norm(self) -> float | None:
        """The last step's gradient norm before clipping, with `max_grad_norm` or `skip_nonfinite`."""
        return self._last.grad_norm if self._last else None

    @property
    def skipped(self) -> bool:
        """Whether the last call of `step` was skipped."""
        return not self._stepped

    @property
    def state_bytes(self) -> int:
        """This process's memory for states, scales and hidden weight bits."""
        with self._lock:
            return sum(member.parameter.state_bytes for member in self._current().members)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler can't unscale float16 gradients, nor skip without waiting, so then the kernels do."""
        return self._capturable or has_float16_gradients(self.param_groups)

    @property
    def _capturable(self) -> bool:
        return all(group.get("capturable") for group in self.param_groups)

    def _current(self) -> Roster:
        """The roster, made anew if anything but hyperparameters has changed."""
        roster = self._roster
        if roster and self._state_is_unedited() and roster.follow(self.param_groups):
            if not self._table.watch.lent or roster.attached:
                return roster
        return self._refreshed()

    def _state_is_unedited(self, tensor: torch.Tensor | None = None) -> bool:
        self._table.take_edits(tensor)
        # A wrapper that copies our attributes shares the table, and may have shown a roster of its own.
        return self.state is self._table and self._table.watch.showing is self._roster

    def _refreshed(self) -> Roster:
        defaults = self._all_defaults
        for group in self.param_groups:  # a wrapper that shares the list may know only torch's keys
            group.update({name: value for name, value in defaults.items() if name not in group})
        return self._adopt(Roster(self._source, self.param_groups, self.state, self._roster))

    def _adopt(self, roster: Roster) -> Roster:
        if self.state is not self._table:
            table = StateTable(dict, self.state)
            table.watch = self._table.watch
            self.state = self._table = table
        roster.install(self._table)
        self._roster, self._steppers, self._table.watch.showing = roster, {}, roster
        return roster

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # GradScaler sets these two for the length of the call.
        found_inf, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        give_way()
        with self._lock:
            if self._table.watch.copying and self._last and self._last.capturing:
                raise uncapturable("a step after a read of decoded 8-bit state; drop that, and step once")
            if found_inf is not None and not self._capturable and found_inf:
                self._stepped, self._last = False, None
                report_skip(self)
            else:
                self._run(self._stepper_of_all, scale, found_inf)
                if self._epoch != Parameter.epoch:
                    self._epoch = Parameter.epoch
                    self._current().install(self._table)
                self._table.renew_copies()
                if self._peer.logs and not self._capturable:
                    self._peer.log(self.param_groups, self._last.shared if self._last else {})
        return loss

    def _show_scalars(self, groups: Sequence[dict[str, Any]]) -> None:
        seats = self._roster.seats.values() if self._roster else ()
        for number, member in {seat.group: seat.member for seat in seats if seat.member}.items():
            self._peer.show(groups[number], member.parameter)

    def eval(self) -> None:
        """Put in the weights to validate or export, if the rule has others than it trains on.

        Steps are then refused until `train()`. For most rules, neither call does anything.
        """
        self._swap(training=False)

    def train(self) -> None:
        """Undo `eval()`."""
        self._swap(training=True)

    @torch.compiler.disable
    def _swap(self, training: bool) -> None:
        if not self._signature.swaps:
            return
        if all(group.get(MODE, True) == training for group in self.param_groups):
            return  # trainers call train() before every step
        if getattr(self, "_partitioned", False):  # which a pickle lacks
            raise InvalidValueError(
                "under ZeroRedundancyOptimizer, eval() would swap this rank's parameters alone; load the "
                "consolidated state dict into a plain optimizer and call its eval(), or use DDP or FSDP2"
            )
        with self._lock, Uninterrupted():
            roster = self._current()
            roster = roster if all(member.fits for member in roster.members) else self._refreshed()
            stepper = Stepper(self._source.signature, list(roster.seats.values()), roster.options, None)
            stepper.swap(training, self._threads or default_threads())
            roster.install(self._table)
            for group in self.param_groups:
                group[MODE] = training

    @torch.compiler.disable
    def step_parameter(self, parameter: torch.Tensor) -> None:
        """Update one parameter, as from `register_post_accumulate_grad_hook`. Step hooks don't run."""
        with self._lock:
            self._run(lambda: self._stepper_of(parameter))
            if self._roster:
                self._roster.install_one(self._roster.seats[parameter], self._table)
            self._table.renew_copies(parameter)
            self._opt_called = True  # or else a scheduler warns that it runs before the first step

    def _run(self, prepare: Callable[[], Stepper], scale: Any = None, found_inf: Any = None) -> None:
        threads = self._threads or default_threads()
        if self._signature.swaps and not all(group.get(MODE, True) for group in self.param_groups):
            raise not_training(self._signature)
        try:
            stepper = prepare()
            self._stepped = stepper.step(scale, found_inf, threads)
        except InvalidValueError:
            for seat in self._roster.seats.values() if self._roster else ():
                check_unwrapped(seat.tensor.grad, f"the gradient of parameter {seat.key!r}")
            # The engine notices for free that a module has moved to another dtype or device.
            if not self._roster or all(member.fits for member in self._roster.members):
                raise
            self._refreshed()
            stepper = prepare()
            self._stepped = stepper.step(scale, found_inf, threads)
        self._last = stepper
        if stepper.captured:
            self._captured.add(stepper)

    def _stepper_of_all(self) -> Stepper:
        roster = self._current()
        stepper = self._steppers.get(None)
        if stepper and not all(member.fits for member in stepper.indirect):
            roster, stepper = self._refreshed(), None
        if stepper and all(grad is None for grad in map(gradient_of, stepper.dormant)):
            return stepper
        seats = list(roster.seats.values())
        self._steppers.pop(None, None)
        for seat in seats:
            if not seat.member and seat.tensor.grad is not None:
                roster.wake(seat, self._table)
        stepper = Stepper(self._source.signature, seats, roster.options, self._shard_group)
        return self._steppers.setdefault(None, stepper)

    def _stepper_of(self, tensor: torch.Tensor) -> Stepper:
        """Looks at this parameter's group alone, so that a backward pass of hooks takes linear time."""
        if self._signature.joint:
            raise InvalidValueError(f"{self._signature.name} steps all parameters together, not one by one")
        roster = self._roster
        if not (roster and roster.follow_one(self.param_groups, tensor) and self._state_is_unedited(tensor)):
            roster = self._refreshed()
        if not isinstance(tensor, torch.Tensor) or tensor not in roster.seats:
            raise InvalidValueError(
                "step_parameter got something that is not among the optimizer's parameters"
            )
        seat = roster.seats[tensor]
        if not seat.member and tensor.grad is not None:
            roster.wake(seat, self._table)
            self._steppers.pop(None, None)
        stepper = self._steppers.get(tensor)
        if not stepper or stepper.dormant:
            if any(options.gate.measures for options in roster.options):
                raise InvalidValueError(
                    "max_grad_norm and skip_nonfinite need all gradients at once, so step_parameter can't "
                    "honour them"
                )
            stepper = self._steppers[tensor] = Stepper(self._source.signature, [seat], roster.options, None)
        return stepper

    @torch.compiler.disable
    def state_dict(self, float32: bool | None = None) -> dict[str, Any]:
        """torch's state dict, with states as stored or, with `float32`, as decoded copies."""
        decode = self.export_float32 if float32 is None else float32

        def export(_: Any, packed: dict[str, Any]) -> None:
            state = packed["state"]
            for group in packed["param_groups"]:
                group.update({name: plain(group[name]) for name in self._option_names if name in group})
            for key, entry in state.items():
                state[key] = contents(entry) if isinstance(entry, dict) else entry
            for seat in self._current().seats.values():
                if seat.member:
                    state[seat.position] = seat.member.exported(self._table.entry(seat.tensor), decode)
            self._show_scalars(packed["param_groups"])
            if not any(state.values()):
                state.clear()  # as for torch's SGD without momentum

        with self._lock, self.register_state_dict_post_hook(export, prepend=True):
            return super().state_dict()

    @torch.compiler.disable
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict of torch's or ours, in any storage format. The optimizer keeps its formats."""
        if not isinstance(state_dict, Mapping):
            raise FormatError(f"the checkpoint is a {type(state_dict).__name__}, expected a dict")
        with self._lock, self._loading():
            super().load_state_dict(dict(state_dict))

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        """Carry the states past torch's loading, which would cast them, between the user's hooks."""
        staged: list[tuple[Roster, dict[torch.Tensor, Any]]] = []
        earlier_groups = self.param_groups

        def stage(_: Any, given: dict[str, Any]) -> dict[str, Any]:
            saved = merged_groups(self._source.signature, self.param_groups, given)
            rest, groups = merged_entries(given["state"]), []
            state: dict[torch.Tensor, Any] = {}
            for group, own in zip(saved, self.param_groups, strict=True):
                pairs = zip(group["params"], own["params"], strict=True)
                self._peer.check(group)
                state |= {p: self._peer.entry(rest.pop(key), group, p) for key, p in pairs if key in rest}
                groups.append({**group, "params": own["params"]})
            staged.append((Roster(self._source, groups, state, None, checkpoint=True), state))
            return {"state": rest, "param_groups": saved}

        def commit(_: Any) -> None:
            [(roster, state)] = staged
            with Uninterrupted():
                for tensor, entry in state.items():
                    if entry:  # one that must wait for its parameter may not share the checkpoint's memory
                        self.state[tensor] = copy.deepcopy(entry) if awaits_memory(tensor) else entry
                keep_rates_on_gpu(earlier_groups, self.param_groups)
                self._adopt(roster)
                self._last = None  # it holds the old states

        with (
            self.register_load_state_dict_pre_hook(stage),
            self.register_load_state_dict_post_hook(commit, prepend=True),
        ):
            yield
