"""Reads bundles."""
