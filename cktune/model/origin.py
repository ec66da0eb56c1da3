"""What a provider declares about all of its kernels.

Measuring, ranking, gating and reporting go by these properties, and never by a provider's name.
"""

import re
from dataclasses import dataclass

_PREFIX = re.compile(r"([a-z][a-z0-9_]*):[^:]")


@dataclass(frozen=True)
class Origin:
    provider: str
    """The name that `--provider` takes."""
    is_library: bool = False
    """They are what a user has without cktune. Speed-ups are measured against them, and a bundle
    holds none of them."""
    is_baseline: bool = False
    """Its one kernel is the default call, which is what a program runs without cktune."""
    is_user_code: bool = False
    """They may have been edited since they were ranked, and may write anywhere. So they are
    verified on first use, and all test data is checked after they run. Their ids mean nothing
    without their kernel set."""
    screened_in_bulk: bool = False
    """There are too many to verify them all. Each is timed, and only the fastest are verified."""
    ids_outlive_upgrades: bool = True
    """False where another version of the library gives the same id to another kernel."""


OWN_KERNELS = Origin("cktune")
USERS_KERNELS = Origin("user", is_user_code=True)


def provider_prefix(kernel_id: str) -> str | None:
    """The NAME in an id of the form `NAME:choice`."""
    match = _PREFIX.match(kernel_id)
    return match[1] if match else None
