"""One format for the log of every service."""

import logging


def log_to(handler: logging.Handler) -> None:
    logging.raiseExceptions = False  # a full disk must not bury its own error in tracebacks
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("banditfleet")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
