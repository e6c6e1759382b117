"""Compiling the numeric steps with Numba, for the agent and the simulator."""
