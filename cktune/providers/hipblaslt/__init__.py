"""AMD's hipBLASLt, called through hip-python, so that each of its solutions can be ranked."""
