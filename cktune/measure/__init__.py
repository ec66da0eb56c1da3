"""Timing rounds, and the worker processes that compile and run candidates."""
