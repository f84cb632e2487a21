"""The error that users see."""


class UserError(ValueError):
    """Something that the user can put right. The command line prints it without a traceback."""
