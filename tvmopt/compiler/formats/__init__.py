"""Widens and rounds stored numbers."""
