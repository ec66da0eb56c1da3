"""A ranking as the tuning file of another stack: PyTorch's TunableOp, hipBLASLt or AITER."""
