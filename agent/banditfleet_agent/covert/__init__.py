"""Covert best-arm identification (Chang and Bloch). See docs/covert.md.

`strategy` holds the loop, `paper` Algorithm 1, and `modes` the other two. The numeric steps are
plain functions over numbers and arrays, so that the simulator can compile these very functions.
They add in explicit loops, because NumPy and Numba round a long sum differently.
"""
