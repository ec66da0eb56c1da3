"""Convolutions."""

CONV = "conv"
