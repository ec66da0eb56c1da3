"""The portable tile family: AMD, NVIDIA and the emulator. Its source is native/tile/."""
