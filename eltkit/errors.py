"""The script's `UserError` and `require`, for modules that must not wait for torch by importing the script.

A program that has imported the script gets `train_elt.UserError` from all of the kit, so it has one class to catch.
"""

import sys


class _UserErrorWithoutScript(Exception):
    """A problem that the user can mend, in a process that has not imported the script."""


def user_error_class() -> type[Exception]:
    """Ask where the error is raised or caught, and never at import, since the script may be imported later."""
    return getattr(sys.modules.get("train_elt"), "UserError", _UserErrorWithoutScript)


def user_error(problem: str) -> Exception:
    return user_error_class()(problem)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def require(holds: object, problem: str) -> None:
    if not holds:
        raise user_error(problem)
