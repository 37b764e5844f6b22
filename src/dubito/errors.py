"""The three ways in which Dubito objects."""


class InputError(ValueError):
    """The model, the data or a setting cannot be used. Raised before the long work starts."""


class FitError(RuntimeError):
    """A run broke down, so there is no posterior to return."""


class TrustWarning(UserWarning):
    """A check found a reason to doubt the posterior."""


def summarise(error: BaseException) -> str:
    """Another library's error as one line, to quote in a message of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0].rstrip('.')}" if lines else type(error).__name__
