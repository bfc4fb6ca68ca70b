"""The exception for invalid user input."""


class InputError(ValueError):
    """Invalid user input. The message is one line that names the location, value, cause and fix."""
