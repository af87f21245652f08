"""The two failures that reach a user as a message, with no traceback."""


class InputError(Exception):
    """Something that the user supplied is wrong. The message says where, and what to do."""


class RunError(Exception):
    """A run could not go on, or a stored run failed a check. The message says why."""


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's error. The rest is advice for its direct callers."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
