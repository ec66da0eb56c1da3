"""Kernel families, kernel sets, the registry and its JSON form."""
