"""Covert best-arm identification (Chang and Bloch). See docs/internals/covert.md.

    strategy     decides when to pull, which arm, and when to stop. Start reading here.
    ledger       counts the steps, and how much they have shown the warden
    planner      the optimisation that tells the strategy which arms to pull
    coordinator  asks the machine for each pull, and records it

The numeric steps are plain functions over numbers and arrays, so that the simulator can compile
the same functions that a live run calls. They sum in explicit loops, because NumPy and Numba round
a long sum differently and both must give the same result.
"""
