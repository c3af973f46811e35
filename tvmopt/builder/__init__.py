"""Chooses kernels and their schedules, and turns them into bundles, libraries and wheels."""
