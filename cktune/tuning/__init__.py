"""From problems and candidates to records."""
