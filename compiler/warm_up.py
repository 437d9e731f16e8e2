"""Delays compilation until it is likely to pay off, so that a small job does not load LLVM."""


class WarmUp:
    """`threshold` is the amount of work that takes about as long without native code as compiling it does."""

    is_skipped = False  # For all warm-ups of this process, once its input is known to be large.

    def __init__(self, threshold: int) -> None:
        self.remaining_work = threshold

    def add_work(self, amount: int) -> bool:
        """Return whether this process should now use native code."""
        self.remaining_work -= amount
        return self.remaining_work < 0 or self.is_skipped
