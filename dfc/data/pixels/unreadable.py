"""The refusal of one image."""

from dfc.errors import DfcError


class UnreadableImage(DfcError):
    """The message gives the reason alone; the caller knows which image it was."""
