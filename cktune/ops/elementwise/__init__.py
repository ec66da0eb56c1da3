"""Formulas applied to whole tensors."""

ELEMENTWISE = "elementwise"
