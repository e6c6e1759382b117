"""`python -m banditfleet`."""

from banditfleet.cli import main

main()
