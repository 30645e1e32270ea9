"""The one exception that users are meant to read."""


class DfcError(Exception):
    """A fault in the input or the surroundings. The message names the cause and the way out."""
