"""Collectives on plain arrays. Nothing here imports torch."""
