"""Display names for stored values of the `part` column, which cannot change between releases."""

_DISPLAY_NAMES = {
    "the lead over the untrained copy": "the gain over the randomly initialized model",
    "untrained copy": "randomly initialized model",
}


def format_part_name(part: str) -> str:
    """Return the display name of the stored value `part`."""
    return _DISPLAY_NAMES.get(part, part)
