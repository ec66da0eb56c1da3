"""A ranking in forms that other programs use: a C++ bundle, a C++ header and CSV."""
