"""tvmopt's rules as optax transformations, with a fused step."""

from .transformation import Optimizer, State, optimizer

__all__ = ["Optimizer", "State", "optimizer"]
