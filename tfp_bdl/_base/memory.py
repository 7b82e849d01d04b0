"""The size of the machine's memory, by which a job is refused before it starts."""

import math
import os


def total() -> float:
    """In bytes; infinite where the system does not say."""
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
