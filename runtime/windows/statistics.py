"""The built-in aggregates for spread and approximate cardinality."""

import math
from typing import Any

import polars as pl

from tidegate.runtime.errors import PlanError
from tidegate.runtime.fields import FieldLike
from tidegate.runtime.windows.aggregates import DISTINCT_VALUES, AccumulatorField, Aggregate
from tidegate.runtime.windows.sketches import compute_sketch_codes, get_estimates

type _Moments = dict[str, float] | None  # The count, the mean, and the sum of squared deviations from the mean.


def _build_moments_column(values: pl.Series, _: pl.Series) -> pl.Series:
    value = pl.col("value").cast(pl.Float64)
    moments = pl.struct(count=value.is_not_null().cast(pl.Float64), mean=value.fill_null(0.0), deviations=pl.lit(0.0))
    return values.alias("value").to_frame().select(moments).to_series()


def _combine_moments(column: pl.Expr) -> pl.Expr:
    count, mean, deviations = map(column.struct.field, ("count", "mean", "deviations"))
    total_mean = (count * mean).sum() / count.sum().clip(1)
    total_deviations = (deviations + count * (mean - total_mean) ** 2).sum()
    moments = pl.struct(count=count.sum(), mean=total_mean, deviations=total_deviations)
    return moments.alias(column.meta.output_name())


def _merge_moments(first: _Moments, second: _Moments) -> _Moments:
    """Chan's formula, which unlike a sum of squares does not cancel when the mean is large."""
    if not (first and first["count"] and second):
        return second or first
    count, difference = first["count"] + second["count"], second["mean"] - first["mean"]
    shift = difference * second["count"] / count
    deviations = first["deviations"] + second["deviations"] + difference * shift * first["count"]
    return {"count": count, "mean": first["mean"] + shift, "deviations": deviations}


def _build_moments(values: list[Any], _: list[int]) -> list[_Moments]:
    return [None if value is None else {"count": 1.0, "mean": float(value), "deviations": 0.0} for value in values]


class Variance(Aggregate):
    """The sample variance or, with `ddof=0`, the population variance. It is null for at most `ddof` values."""

    accumulator_fields = (
        AccumulatorField(_build_moments_column, _combine_moments, lambda: None, _build_moments, _merge_moments),
    )
    requires_numeric_input = True

    def __init__(self, field: FieldLike, *, ddof: int = 1, where: FieldLike | None = None) -> None:
        super().__init__(field, where=where)
        if ddof not in (0, 1):
            raise PlanError(f"ddof is 1 for a sample or 0 for a population, not {ddof!r}.")
        self.ddof = int(ddof)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.field}{'' if self.ddof else ', ddof=0'})"

    def build_result_expression(self, *field_values: pl.Expr) -> pl.Expr:
        count, deviations = map(field_values[0].struct.field, ("count", "deviations"))
        return pl.when(count > self.ddof).then(deviations / (count - self.ddof))

    def get_result(self, *field_values: Any) -> Any:
        [moments] = field_values
        is_defined = moments and moments["count"] > self.ddof
        return moments["deviations"] / (moments["count"] - self.ddof) if is_defined else None


class StdDev(Variance):
    """The square root of `Variance`."""

    def build_result_expression(self, *field_values: pl.Expr) -> pl.Expr:
        return super().build_result_expression(*field_values).sqrt()

    def get_result(self, *field_values: Any) -> Any:
        return (variance := super().get_result(*field_values)) and math.sqrt(variance)


class ApproxCountDistinct(Aggregate):
    """The number of distinct values, with a standard error of about 1%. Its state grows only logarithmically."""

    accumulator_fields = (
        DISTINCT_VALUES._replace(
            build_column=lambda values, time: DISTINCT_VALUES.build_column(compute_sketch_codes(values), time),
            build_values=lambda values, time: DISTINCT_VALUES.build_values(
                compute_sketch_codes(values).to_list(), time
            ),
        ),
    )

    def build_result_expression(self, *field_values: pl.Expr) -> pl.Expr:
        return pl.lit(get_estimates()).gather(field_values[0].list.len())

    def get_result(self, *field_values: Any) -> Any:
        return get_estimates()[len(field_values[0])]
