"""Compilers, toolchains and the cache of compiled code. None of them needs a device."""
