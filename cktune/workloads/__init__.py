"""Readers of users' problem lists."""
