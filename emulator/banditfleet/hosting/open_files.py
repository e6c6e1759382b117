"""Every connection and every child process takes a file descriptor."""

import resource

from banditfleet_core.errors import RunError

_SPARE = 100


def allow_open_files(machines: int) -> None:
    """Raise this process's limit, which its children inherit, or say why that cannot be done."""
    needed = machines + _SPARE
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
    except (ValueError, OSError):
        raise RunError(
            f"{machines:,} machines need {needed:,} open files, and the hard limit is {hard:,}. "
            f"Raise it with `ulimit -n {needed}` as root, or in /etc/security/limits.conf."
        ) from None
