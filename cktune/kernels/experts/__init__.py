"""What the families share for grouped GEMMs and expert layers. See native/experts/."""
