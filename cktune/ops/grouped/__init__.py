"""Grouped GEMMs: many products, whose sizes come from offsets on the device."""

GROUPED = "grouped"
