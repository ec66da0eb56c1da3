"""Formulas applied to whole tensors."""
