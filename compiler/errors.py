"""The error that makes a function run in CPython."""


class UnsupportedCodeError(Exception):
    """The compiler cannot prove that it would compute CPython's result. The message names the construct."""

    location = ""  # `file:line` of the innermost user code.

    def __str__(self) -> str:
        return f"{self.location}: {self.args[0]}" if self.location else str(self.args[0])


class MissingAttributeError(UnsupportedCodeError):
    """A captured object lacks an attribute, which it may get before the function runs."""
