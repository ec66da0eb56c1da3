"""Which commit of the user's project a check measured."""

import subprocess


def checked_out_commit() -> str | None:
    """None outside a git repository, or without git."""
    try:
        command = "git", "rev-parse", "--verify", "--quiet", "HEAD"
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return done.stdout.strip()
