"""Writes TensorIR."""
