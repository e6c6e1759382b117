"""Compares two machines on the same command at the same time, as docs/reference/rules.md specifies.

At each check, `pairs` pairs the new pulls of two machines, `scores` turns those pairs into a bet,
and `peers` does both for each machine and each of its peers. The files in `rules/` then read the
scores. All that one check leaves to the next is in `state`.
"""
