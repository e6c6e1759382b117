"""Compiles numeric code with Numba, for the agent and the simulator.

`kernels` knows whether our own code is worth compiling, and `compiling` does it. `linking` is for
users' files. See docs/internals/compiling.md.
"""
