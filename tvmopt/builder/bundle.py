"""Builds a bundle: a folder with a module for each target and a manifest."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..compiler.cpu import entries
from ..compiler.cpu import module as cpu_module
from ..compiler.cuda import module as cuda_module
from ..compiler.front.kernel import Kernel
from ..compiler.targets import Target
from ..runtime.bundles import manifest
from .logs import Schedule
from .publishing import publish

Modules = Sequence[tuple[Target, Sequence[tuple[Kernel, Schedule]]]]


def write(modules: Modules, folder: Path, answers: bytes | None = None) -> None:
    """A bundle for this package's own use: each target's kernels, with no single-tensor entries."""
    publish(folder, files(modules, answers, single=False))


def draft(modules: Modules, answers: bytes | None, single: bool = False) -> dict[str, Any]:
    """The manifest's content, but for each module's `file`."""
    rules = {kernel.rule.name: kernel.rule for _, kernels in modules for kernel, _ in kernels}
    return {
        "rules": {name: rule.signature.to_json() for name, rule in rules.items()},
        "own_rules": [name for name, rule in rules.items() if not rule.built_in],
        "modules": [
            {
                "target": target.name,
                "tvm_target": target.config,
                "requires": asdict(target.requires),
                "kernels": [_listing(*pair, single and target.backend == "cpu") for pair in kernels],
            }
            for target, kernels in modules
        ],
        "answers": manifest.record("answers", ".safetensors", answers) if answers else None,
    }


def files(modules: Modules, answers: bytes | None, single: bool) -> dict[str, bytes]:
    """With the manifest last."""
    content = draft(modules, answers, single)
    made = {content["answers"]["name"]: answers} if answers else {}
    for entry, (target, kernels) in zip(content["modules"], modules, strict=True):
        library = _compiled(kernels, target, single)
        entry["file"] = manifest.record(target.name, ".so", library)
        made[entry["file"]["name"]] = library
    return made | {manifest.NAME: manifest.encode(content)}


def _compiled(kernels: Sequence[tuple[Kernel, Schedule]], target: Target, single: bool) -> bytes:
    pairs = [(kernel, schedule.knobs) for kernel, schedule in kernels]
    if target.backend == "cpu":
        return cpu_module.build_module(pairs, target, single)
    return cuda_module.build_module(pairs, target)


def _listing(kernel: Kernel, schedule: Schedule, single: bool) -> dict[str, Any]:
    listing = {"name": kernel.spec.name, "layout": kernel.layout.to_json(), "schedule": asdict(schedule)}
    return listing | ({"entry": entries.convention(kernel)} if single else {})
