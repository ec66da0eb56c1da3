"""Grouped GEMMs and expert layers on Hopper. See native/hopper/grouped.h."""
