"""The two failures that reach a user as a message, with no traceback."""


class InputError(Exception):
    """Something that the user supplied is wrong. The message says where, and what to do."""


class RunError(Exception):
    """A run could not go on, or a stored run failed a check. The message says why."""


def first_line(error: BaseException) -> str:
    """Of a library's error, whose other lines are advice to those who call it themselves."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
