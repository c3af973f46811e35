"""The places where a parameter can live."""

import functools

from ..arrays.views import CPU, DeviceId
from .base import Device
from .host import HOST


@functools.cache
def device_for(device: DeviceId) -> Device:
    if device == CPU:
        return HOST
    from .cuda.device import Gpu

    return Gpu(device[1])
