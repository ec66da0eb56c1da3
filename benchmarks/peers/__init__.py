"""Other projects' kernels, as kernel sets that race in the same rounds as cktune's."""
