"""Ranking files, kernel selection and the dispatcher."""
