"""`python -m banditfleet`."""

from banditfleet.cli import main

try:
    main()
finally:
    # If Ctrl-C lands in an `exec`, as when a dataclass is made, CPython takes it for unhandled and
    # ends a module by SIGINT, whatever its exit code. The next `exec` makes it forget that.
    exec("")
