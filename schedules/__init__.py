"""The design spaces that tuning searches, and their untuned defaults."""

import importlib
from types import ModuleType


def for_backend(name: str) -> ModuleType:
    """The module for "cpu" or "cuda". Each has `Knobs`, `space`, `default`, `unscheduled` and `streaming`."""
    return importlib.import_module(f".{name}", __name__)
