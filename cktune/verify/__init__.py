"""The reference, and the checks of a kernel's output against it."""
