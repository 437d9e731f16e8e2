"""Computes the result of each built-in aggregate from the columns that `partials` describes."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from tidegate.runtime.batch import IntArray
from tidegate.runtime.tables.exact_sums import compute_variances, round_digits
from tidegate.runtime.tables.partials import Groups, GroupValues
from tidegate.runtime.values.casts import create_null_series
from tidegate.runtime.values.nested import build_lists
from tidegate.runtime.windows import aggregates as built_in
from tidegate.runtime.windows.aggregates import Aggregate
from tidegate.runtime.windows.sketches import get_estimates
from tidegate.runtime.windows.statistics import ApproxCountDistinct, StdDev, Variance


def compute_result(
    aggregate: Aggregate, input_index: int, columns: pl.DataFrame, sorted_values: Mapping[int, GroupValues]
) -> pl.Series:
    """`sorted_values` has the values of the inputs of the kind `weights`, by input index."""

    def get_column(kind: str) -> pl.Series:
        name = f"{kind} {input_index}"
        return columns[name] if name in columns else create_null_series(name, pl.Null, len(columns))

    def get_counts(kind: str) -> pl.Series:
        return get_column(kind).cast(pl.Int64).fill_null(0)

    def get_digits(kind: str) -> dict[str, IntArray]:
        prefix = f"{kind} {input_index} "
        return {c.name.removeprefix(prefix): c.fill_null(0).to_numpy() for c in columns if c.name.startswith(prefix)}

    def apply_result_expression(*field_values: pl.Series) -> pl.Series:
        frame = pl.DataFrame({str(index): column for index, column in enumerate(field_values)})
        return frame.select(aggregate.build_result_expression(*map(pl.col, frame.columns))).to_series()

    match aggregate:
        case built_in.Count():
            return get_counts("count")
        case built_in.CountDistinct():
            return get_counts("distinct")
        case ApproxCountDistinct():
            return get_estimates().gather(get_counts("distinct"))
        case built_in.Sum():
            return _compute_sums(get_column("sum"), get_digits("sum"))
        case built_in.Mean():
            return apply_result_expression(_compute_sums(get_column("sum"), get_digits("sum")), get_counts("count"))
        case Variance():
            zeros = {"0": np.zeros(len(columns), np.int64)}
            sums, squares, counts = zeros | get_digits("floats"), zeros | get_digits("squares"), get_counts("count")
            variances = pl.Series(compute_variances(sums, squares, counts.to_numpy(), aggregate.ddof), dtype=pl.Float64)
            return variances.sqrt() if isinstance(aggregate, StdDev) else variances
        case built_in.Quantile():
            return _compute_quantiles(sorted_values[input_index], len(columns), aggregate.q)
        case built_in.List():
            groups, values, weights = sorted_values[input_index]
            items = values.gather(np.repeat(np.arange(len(values)), weights))
            lengths = Groups(groups, len(columns)).sum_integers(weights)
            return apply_result_expression(build_lists(items, pl.Series(lengths)))
    kind = "min" if isinstance(aggregate, built_in.Min | built_in.First) else "max"
    candidates = get_column(f"{kind}_candidates")
    extrema = get_column(kind) if candidates.dtype == pl.Null else candidates.list.first()
    return extrema if extrema.dtype == pl.Null else apply_result_expression(extrema)


def _compute_quantiles(sorted_values: GroupValues, group_count: int, q: float) -> pl.Series:
    """The cost follows the number of distinct values, because their duplicates are not expanded."""
    groups, values, weights = sorted_values
    if not len(values):
        return create_null_series("", pl.Float64, group_count)
    counts, floats = Groups(groups, group_count).sum_integers(weights), values.cast(pl.Float64).to_numpy()
    ranks, offsets = (counts - 1) * q, np.cumsum(counts) - counts
    low, high = (
        floats.take(np.searchsorted(np.cumsum(weights), offsets + rank.astype(np.int64), "right"), mode="clip")
        for rank in (np.floor(ranks), np.ceil(ranks))
    )
    with np.errstate(all="ignore"):
        quantiles = np.where(low == high, low, low + (high - low) * (ranks - np.floor(ranks)))
    return pl.Series(quantiles).scatter(np.flatnonzero(counts == 0), None)


def _compute_sums(exact_sums: pl.Series, digits: dict[str, IntArray]) -> pl.Series:
    """A field of Python numbers can be integers in one batch and floats in another."""
    if digits:
        return pl.Series(round_digits(digits, exact_sums.cast(pl.Float64).fill_null(0.0).to_numpy()))
    if exact_sums.dtype in (pl.Null, pl.Int128):
        narrow_sums = exact_sums.cast(pl.Int64, strict=False)
        exact_sums = narrow_sums if narrow_sums.null_count() == exact_sums.null_count() else exact_sums
    return exact_sums.fill_null(strategy="zero")
