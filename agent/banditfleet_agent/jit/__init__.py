"""Compiles numeric code with Numba, for the agent and the simulator.

`compiling` is for our own functions, and `linking` for users' files.
See docs/internals/compiling.md.
"""
