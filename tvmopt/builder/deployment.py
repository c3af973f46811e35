"""Builds a bundle to deploy: with known answers, single-tensor entries and any extras."""

from collections.abc import Sequence
from pathlib import Path

from ..compiler.front.kernel import describe
from ..compiler.targets import Target, distinct
from ..compiler.targets.toolchain import Toolchain
from ..rules import Rule
from ..runtime.abi.spec import Spec
from . import bundle
from .answers import known_answers
from .extras import Extras
from .logs import schedule_for
from .publishing import check_destination, publish

_BUNDLE_ALONE = Extras()


def check(
    wanted: Sequence[tuple[Rule, Spec]], targets: Sequence[Target], folder: Path, extras: Extras
) -> None:
    """Refuse what would stop a build, before any long work."""
    check_destination(folder, any(target.platform.bundles for target in targets))
    extras.check([rule for rule, _ in wanted], targets, folder)
    for target in targets:
        Toolchain.find(target)


def build(
    wanted: Sequence[tuple[Rule, Spec]],
    targets: Sequence[Target],
    folder: Path,
    logs: Path | None,
    extras: Extras = _BUNDLE_ALONE,
) -> list[Path]:
    """Build a bundle to deploy, and return the extras' files. Nothing is written until all has compiled."""
    targets = distinct(targets)
    check(wanted, targets, folder, extras)
    kernels = [describe(rule, spec) for rule, spec in wanted]
    modules = [
        (target, [(kernel, schedule_for(kernel.spec, target, logs)) for kernel in kernels])
        for target in targets
    ]
    bundled = [(target, scheduled) for target, scheduled in modules if target.platform.bundles]
    files = bundle.files(bundled, known_answers(kernels), single=True) if bundled else {}
    made = extras.files(modules, files)
    publish(
        folder, made | files, lambda path: extras.earlier([rule for rule, _ in wanted], path), bool(files)
    )
    return [folder / name for name in made]
