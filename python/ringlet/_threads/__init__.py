"""Ranks as threads. `identity` and `plugin` are always loaded, so they import nothing heavy."""
