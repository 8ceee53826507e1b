"""The error that a user can fix."""


class UsageError(ValueError):
    """A wrong call or unreadable input. The message names the cause; the commands exit with status 2."""
