"""Takes nested Series apart and builds them, so that each conversion is written only for non-nested types."""

from collections.abc import Callable, Sequence

import polars as pl


def flatten_lists(lists: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return the items of a List, Array or Map series, and each row's length. A map's items are key-value structs."""
    if isinstance(lists.dtype, pl.Map):
        lists = lists.map.entries()
    elif isinstance(lists.dtype, pl.Array):
        lists = lists.arr.to_list()
    return lists.explode(empty_as_null=False, keep_nulls=False), lists.list.len()


def build_lists(items: pl.Series, lengths: pl.Series) -> pl.Series:
    """Split `items` into lists of `lengths`. A null length gives a null list."""
    # A broadcast `list.slice` would be shorter, but it loses the logical types of struct fields.
    counts = lengths.cast(pl.Int64)
    stops = counts.cum_sum()
    gather_items = pl.element().map_batches(items.gather, items.dtype, is_elementwise=True)
    return pl.select(pl.int_ranges(stops - counts, stops).list.eval(gather_items).alias(items.name)).to_series()


def build_maps(entries: pl.Series, lengths: pl.Series) -> pl.Series:
    """Split a series of key-value structs into maps of `lengths`."""
    key_dtype, value_dtype = entries.struct.schema.values()
    return build_lists(entries, lengths).cast(pl.Map(key_dtype, value_dtype))


def build_structs(name: str, fields: Sequence[pl.Series], is_valid: pl.Series) -> pl.Series:
    """Combine `fields` into structs, which are null where `is_valid` is false."""
    if not fields:
        return pl.Series(name, [{} if flag else None for flag in is_valid], pl.Struct([]))
    structs = pl.DataFrame(fields).to_struct(name)
    return structs if is_valid.all() else pl.select(pl.when(is_valid).then(structs).alias(name)).to_series()


def get_struct_fields(structs: pl.Series) -> list[pl.Series]:
    return structs.struct.unnest().get_columns() if structs.struct.fields else []


def map_leaves(series: pl.Series, convert: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Apply the element-wise function `convert` to each non-nested part of `series`. Arrays become lists."""
    if isinstance(series.dtype, pl.Struct):
        fields = [map_leaves(field, convert) for field in get_struct_fields(series)]
        return build_structs(series.name, fields, series.is_not_null())
    if isinstance(series.dtype, pl.List | pl.Array | pl.Map):
        items, lengths = flatten_lists(series)
        return (build_maps if isinstance(series.dtype, pl.Map) else build_lists)(map_leaves(items, convert), lengths)
    return convert(series).alias(series.name)
