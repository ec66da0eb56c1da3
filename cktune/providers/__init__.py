"""Providers: where candidates come from. provider.py has the protocol, and registry.py the list."""
