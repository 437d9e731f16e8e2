"""Infers schemas by running expressions on an empty frame. The type Null means "unknown until run time"."""

from collections.abc import Callable

import polars as pl

from tidegate.runtime.errors import PlanError, TidegateError
from tidegate.runtime.fields import Field
from tidegate.runtime.udf_calls import extract_polars_message


def infer_schema(query: Callable[[pl.DataFrame], pl.DataFrame], input_schema: pl.Schema) -> pl.Schema | None:
    """Return the schema of the result of `query`, or None if it depends on a column whose type is unknown."""
    try:
        return query(pl.DataFrame(schema=input_schema)).schema
    except pl.exceptions.PolarsError as error:
        if pl.Null in input_schema.dtypes() and not isinstance(error, pl.exceptions.ColumnNotFoundError):
            return None
        raise PlanError(extract_polars_message(error)) from None
    except TidegateError as error:
        raise PlanError(str(error)) from None


def infer_field_type(field: Field, input_schema: pl.Schema | None) -> pl.DataType:
    """Return the type of `field`, or Null if it is unknown.

    >>> schema = pl.Schema({"price": pl.Int64})
    >>> infer_field_type(Field(pl.col("price") / 2), schema), infer_field_type(Field(len), schema)
    (Float64, Null)
    """
    if input_schema is None or not field.columnar:
        return pl.Null()
    schema = infer_schema(lambda frame: frame.select(field.to_expression(frame.schema)), input_schema)
    return schema.dtypes()[0] if schema else pl.Null()
