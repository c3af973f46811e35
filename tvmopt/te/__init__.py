"""Rules as ordinary TVM compute definitions, for you to read, schedule or fuse."""

from .definition import compute, initial_states, prim_func
from .options import hyper, switches

__all__ = ["compute", "hyper", "initial_states", "prim_func", "switches"]
