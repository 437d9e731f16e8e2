"""Base exception classes, defined in the lowest layer so that every layer can raise them."""


class TidegateError(Exception):
    """A non-retryable error. The message names the cause and the fix."""


class PlanError(TidegateError):
    """An invalid job definition, raised at the API call that introduces it."""


class RestoreError(TidegateError):
    """A checkpoint or savepoint cannot be restored."""
