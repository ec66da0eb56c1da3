"""NVIDIA's cuBLASLt, called directly, so that each of its algorithms can be ranked."""
