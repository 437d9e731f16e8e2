"""The sink that discards records: SQL's `blackhole` connector."""

from typing import Any

from tidegate.runtime.rows import Records
from tidegate.runtime.sink import Sink, WriteContext, Writer


class DiscardSink(Sink[Any], Writer):
    accepts_weights = True

    def open(self, context: WriteContext) -> Writer:
        return self

    def write(self, records: Records) -> None:
        """Do nothing."""
