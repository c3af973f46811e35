"""The GPUs that kernels are built for."""

import re

from ...runtime.arrays.views import CUDA, DeviceId
from ...runtime.devices.cuda import driver
from ...runtime.devices.machine import Requirements, architecture
from ...runtime.errors import InvalidValueError, unknown
from .platforms import LINUX
from .presets import Target

_FAST_MATH = "-fast-math"
_OLDEST = 70


def _target(name: str, capability: int, arch: str) -> Target:
    config = {"kind": "cuda", "arch": f"sm_{capability}"}
    requires = Requirements(arch, (), cuda=capability)
    return Target(name, config, requires, lanes=4, native_half=True, platform=LINUX[arch])


PRESETS = {
    **{f"sm_{number}": _target(f"sm_{number}", number, architecture()) for number in (80, 87, 89, 90)},
    "jetson-orin": _target("jetson-orin", 87, "aarch64"),
}


def of_device(device: DeviceId) -> Target:
    return find(f"sm_{driver.capability(device[1])}")


def find(key: str) -> Target:
    """A preset, any sm_NN, or "cuda" for the first GPU; each also with "-fast-math" at its end.

    No kernel uses an instruction that only sm_NNa or sm_NNf has, so those are taken as sm_NN.
    """
    spelled = key.replace("_", "-")
    base = spelled.removesuffix(_FAST_MATH)
    if numbered := re.fullmatch(r"sm-([1-9][0-9]{1,2})[af]?", base):
        if int(numbered[1]) < _OLDEST:
            raise InvalidValueError(f"the target {key} is too old, expected sm_{_OLDEST} or later")
        name, capability, arch = f"sm_{numbered[1]}", int(numbered[1]), architecture()
    elif base == "cuda" or base in PRESETS:
        known = PRESETS.get(base) or of_device((CUDA, 0))
        name, capability, arch = known.name, known.requires.cuda or 0, known.requires.arch
    else:
        raise InvalidValueError(unknown("target", key, ["cuda", *PRESETS]))
    return _target(name + spelled.removeprefix(base), capability, arch)


def wants_fast_math(target: Target) -> bool:
    return target.name.endswith(_FAST_MATH)
