"""Verifies and times kernels, with no compiler."""
