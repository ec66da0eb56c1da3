"""Numbers in sentences."""


def counted(number: int, singular: str, plural: str | None = None) -> str:
    """Such as "1 problem" or "2,048 problems". Give `plural` where adding an s does not make it."""
    words = singular if number == 1 else plural or f"{singular}s"
    return f"{number:,} {words}"
