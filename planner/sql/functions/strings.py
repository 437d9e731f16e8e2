"""String functions. Positions count characters from 1."""

import hashlib
import re
import uuid
from functools import partial
from urllib.parse import quote_plus, unquote_plus, urlsplit

import polars as pl

from tidegate.planner.sql.casts import cast_value
from tidegate.planner.sql.errors import SqlError, suggest_name
from tidegate.planner.sql.functions.arithmetic import call_per_row
from tidegate.planner.sql.functions.logic import propagate_nulls
from tidegate.planner.sql.functions.registry import (
    ANY,
    BYTES,
    INTEGER,
    TEXT,
    call_function,
    define_expression,
    define_function,
    define_macro,
)
from tidegate.planner.sql.types import format_type
from tidegate.planner.sql.values import Function, Value, build_constant
from tidegate.runtime.scalar_calls import call_python, map_distinct_texts, map_rows

_STRING = pl.String()
_URL_PARTS = {"PROTOCOL": "scheme", "AUTHORITY": "netloc", "HOST": "hostname", "PATH": "path", "REF": "fragment"}
_CHARSETS = "US-ASCII", "ISO-8859-1", "UTF-8", "UTF-16BE", "UTF-16LE"

define_expression("UPPER", lambda text: text.str.to_uppercase(), TEXT)
define_expression("LOWER", lambda text: text.str.to_lowercase(), TEXT)
define_expression("CHAR_LENGTH, CHARACTER_LENGTH", lambda text: text.str.len_chars().cast(pl.Int32), TEXT)
define_expression("REVERSE", lambda text: text.str.reverse(), TEXT)
define_expression("STARTSWITH", lambda text, prefix: text.str.starts_with(prefix), TEXT, TEXT)
define_expression("ENDSWITH", lambda text, suffix: text.str.ends_with(suffix), TEXT, TEXT)
define_expression("LEFT", lambda text, count: text.str.head(count.clip(0)), TEXT, INTEGER)
define_expression("RIGHT", lambda text, count: text.str.tail(count.clip(0)), TEXT, INTEGER)
define_expression("TO_BASE64", lambda text: text.str.encode("base64"), TEXT)
define_expression("FROM_BASE64", lambda text: text.str.decode("base64").cast(pl.String), TEXT, can_raise=True)
define_expression("UNHEX", lambda text: text.str.decode("hex", strict=False), TEXT)
define_expression("IS_DIGIT", lambda text: text.str.contains(r"^\d+$").fill_null(False), TEXT)
define_expression("IS_ALPHA", lambda text: text.str.contains(r"^\p{L}+$").fill_null(False), TEXT)
define_expression("IS_DECIMAL", lambda text: text.cast(pl.Float64, strict=False).is_not_null(), TEXT)
define_expression("UUID", lambda: call_per_row(lambda: str(uuid.uuid4()), _STRING), is_volatile=True)


def _capitalize_words(text: str) -> str:
    return re.sub("[A-Za-z0-9]+", lambda word: word[0].capitalize(), text)


def _translate_characters(text: str, sources: str, targets: str) -> str:
    pairs = [(ord(source), targets[index : index + 1]) for index, source in enumerate(sources)]
    return text.translate(dict(reversed(pairs)))


def _compute_digest(algorithm: str, text: str) -> str:
    return hashlib.new(algorithm, text.encode()).hexdigest()


def _define_python_function(name: str, function: object, *parameters: object, dtype: pl.DataType = _STRING) -> None:
    define_expression(name, lambda *arguments: call_python(function, arguments, dtype), *parameters)  # type: ignore[arg-type]


_define_python_function("INITCAP", _capitalize_words, TEXT)
_define_python_function("TRANSLATE", _translate_characters, TEXT, TEXT, TEXT)
_define_python_function("REPEAT", str.__mul__, TEXT, INTEGER)
_define_python_function("CHR", lambda code: chr(code % 256) if code >= 0 else "", INTEGER)
_define_python_function("ASCII", lambda text: ord(text[:1] or "\0"), TEXT, dtype=pl.Int32())
_define_python_function("BIN", lambda number: f"{number % 2**64:b}", INTEGER)
_define_python_function("URL_ENCODE", lambda text: quote_plus(text, safe="*").replace("~", "%7E"), TEXT)
_define_python_function("URL_DECODE", unquote_plus, TEXT)
for _name in "MD5", "SHA1", "SHA224", "SHA256", "SHA384", "SHA512":
    _define_python_function(_name, partial(_compute_digest, _name.lower()), TEXT)


@define_function("HEX", ANY)
def _format_hexadecimal(value: Value) -> pl.Expr:
    if value.dtype.is_integer():
        return call_python(lambda number: f"{number % 2**64:X}", [value.expression], _STRING)
    return TEXT.coerce_value(value, "The argument of HEX").expression.str.encode("hex").str.to_uppercase()


@define_function("CONCAT", ANY, is_variadic=True, result_type=_STRING)
def _concatenate_values(*values: Value) -> pl.Expr:
    if any(isinstance(value.dtype, pl.List) for value in values):
        raise SqlError("|| and CONCAT join text. ARRAY_CONCAT joins arrays.")
    return pl.concat_str(cast_value(value, _STRING).expression for value in values)


@define_function("CONCAT_WS", TEXT, ANY, is_variadic=True)
def _join_texts(separator: Value, *values: Value) -> pl.Expr:
    return pl.concat_list(cast_value(value, _STRING).expression for value in values).list.join(separator.expression)


@define_function("SUBSTRING, SUBSTR", TEXT, INTEGER, INTEGER, optional=1)
def _slice_text(text: Value, start: Value, length: Value | None = None) -> pl.Expr:
    """Position 0 is the same as 1, and a negative one counts from the end. A negative length gives NULL."""
    position = start.expression
    if start.is_constant and start.constant is not None and start.constant >= 0:
        offset = pl.lit(max(start.constant - 1, 0))
    else:
        size = text.expression.str.len_chars().cast(pl.Int64)
        offset = pl.when(position < -size).then(size).when(position > 0).then(position - 1).otherwise(position)
    if length is None:
        return text.expression.str.slice(offset)
    return pl.when(length.expression >= 0).then(text.expression.str.slice(offset, length.expression.clip(0)))


@define_function("OVERLAY", TEXT, TEXT, INTEGER, INTEGER, optional=1)
def _overlay_text(text: Value, replacement: Value, start: Value, length: Value | None = None) -> pl.Expr:
    offset = (start.expression - 1).clip(0)
    end = offset + (length.expression.clip(0) if length else replacement.expression.str.len_chars())
    return pl.concat_str(text.expression.str.head(offset), replacement.expression, text.expression.str.slice(end))


@define_function("POSITION, LOCATE", TEXT, TEXT, INTEGER, optional=1)
def _find_substring(needle: Value, text: Value, start: Value | None = None) -> pl.Expr:
    skipped = (start.expression - 1).clip(0) if start else pl.lit(0)
    remainder = text.expression.str.slice(skipped)
    prefix_length = remainder.str.splitn(needle.expression, 2).struct[0].str.len_chars()
    is_found = remainder.str.contains(needle.expression, literal=True)
    position = pl.when(needle.expression == "").then(1).when(is_found).then(prefix_length + skipped + 1).otherwise(0)
    return propagate_nulls([remainder, needle.expression], position.cast(pl.Int32))


define_function("INSTR", TEXT, TEXT)(lambda text, needle: _find_substring(needle, text))


def _strip_text(method: str, text: Value, characters: Value | None = None) -> pl.Expr:
    if characters is None:
        return getattr(text.expression.str, method)(" ")  # type: ignore[no-any-return]
    return propagate_nulls([characters.expression], getattr(text.expression.str, method)(characters.expression))


for _name, _method in {"BTRIM": "strip_chars", "LTRIM": "strip_chars_start", "RTRIM": "strip_chars_end"}.items():
    define_function(_name, TEXT, TEXT, optional=1)(partial(_strip_text, _method))


def _pad_text(is_left: bool, text: Value, length: Value, padding: Value) -> pl.Expr:
    def pad_row(text: str, length: int, padding: str) -> str | None:
        if length < 0 or not padding:
            return None
        fill = (padding * (length // len(padding) + 1))[: max(length - len(text), 0)]
        return fill + text[:length] if is_left else text[:length] + fill

    if not (padding.is_constant and padding.constant and len(padding.constant) == 1):
        return call_python(pad_row, [text.expression, length.expression, padding.expression], _STRING)
    size = length.expression.clip(0)
    truncated = text.expression.str.head(size).str
    return pl.when(length.expression >= 0).then(
        (truncated.pad_start if is_left else truncated.pad_end)(size, padding.constant)
    )


define_function("LPAD", TEXT, INTEGER, TEXT)(partial(_pad_text, True))
define_function("RPAD", TEXT, INTEGER, TEXT)(partial(_pad_text, False))


@define_function("REPLACE", TEXT, TEXT, TEXT)
def _replace_text(text: Value, old: Value, new: Value) -> pl.Expr:
    if isinstance(old.constant, str) and isinstance(new.constant, str):
        return text.expression.str.replace_all(old.constant, new.constant, literal=True)
    return call_python(str.replace, [text.expression, old.expression, new.expression], _STRING)


define_expression("SPLIT", lambda text, separator: text.str.split(separator), TEXT, TEXT)


def _get_split_part(parts: Value, index: Value) -> pl.Expr:
    """`index` counts from 0. Empty text has no parts."""
    part = parts.expression.list.get(index.expression, null_on_oob=True)
    if index.is_constant and (index.constant or 0) > 0:
        return part
    return pl.when((index.expression >= 0) & ((part != "") | (parts.expression.list.len() > 1))).then(part)


@define_macro("SPLIT_INDEX", TEXT, TEXT, INTEGER)
def _split_and_index(text: Value, separator: Value, index: Value) -> Value:
    return Function("SPLIT PART", _get_split_part)(call_function("SPLIT", text, separator), index)


@define_function("STR_TO_MAP", TEXT, TEXT, TEXT, optional=2)
def _parse_map(text: Value, *separators: Value) -> pl.Expr:
    """The separators of the entries, and of a key and its value, are regular expressions."""
    patterns = [separator.get_constant("A separator") for separator in separators] + [",", "="][len(separators) :]
    try:
        entry_separator, key_separator = map(re.compile, patterns)
    except re.PatternError as error:
        raise SqlError(f"The separator {error.pattern!r} is not a valid regular expression: {error}.") from None

    def list_entries(text: str) -> list[dict[str, str | None]]:
        pairs = ([*key_separator.split(entry, 1), None] for entry in entry_separator.split(text) if entry)
        return [{"key": pair[0], "value": pair[1]} for pair in pairs]

    entry_type = pl.Struct({"key": _STRING, "value": _STRING})
    return call_python(list_entries, [text.expression], pl.List(entry_type)).list.to_map()


@define_macro("SHA2", TEXT, INTEGER)
def _choose_digest(text: Value, bit_count: Value) -> Value:
    if bit_count.get_constant("The hash length") not in (224, 256, 384, 512):
        raise SqlError(f"The hash length must be 224, 256, 384 or 512, not {bit_count.constant}.")
    return call_function(f"SHA{bit_count.constant}", text)


@define_macro("ELT", INTEGER, ANY, is_variadic=True)
def _choose_argument(index: Value, *values: Value) -> Value:
    return call_function("ITEM", call_function("ARRAY", *values), index)


define_macro("TYPEOF", ANY)(lambda value: build_constant(format_type(value.dtype)))


def _get_charset(charset: Value) -> str:
    if (name := charset.get_constant("The character set").upper()) not in _CHARSETS:
        raise SqlError(f"The character set {name!r} is not supported.{suggest_name(name, _CHARSETS, 'names')}")
    return str(name)


@define_function("ENCODE", TEXT, TEXT)
def _encode_text(text: Value, charset: Value) -> pl.Expr:
    name = _get_charset(charset)
    return call_python(lambda text: text.encode(name, "replace"), [text.expression], pl.Binary())


@define_function("DECODE", BYTES, TEXT)
def _decode_bytes(data: Value, charset: Value) -> pl.Expr:
    name = _get_charset(charset)
    return call_python(lambda data: data.decode(name, "replace"), [data.expression], _STRING)


@define_function("PARSE_URL", TEXT, TEXT, TEXT, optional=1)
def _get_url_part(url: Value, part: Value, key: Value | None = None) -> pl.Expr:
    attributes = _URL_PARTS | {"QUERY": "query"}
    if (name := part.get_constant("The URL part")) not in attributes or (key and name != "QUERY"):
        raise SqlError(f"{name!r} is not a URL part that applies here.{suggest_name(name, attributes, 'parts')}")

    def extract_part(text: str | None) -> str | None:
        try:
            parts = urlsplit(text or "")
        except ValueError:
            return None
        return (getattr(parts, attributes[name]) or ("" if name == "PATH" else None)) if parts.scheme else None

    result = map_distinct_texts(url.expression, lambda urls: map_rows(extract_part, _STRING, urls.to_frame()), _STRING)
    if key is None:
        return result
    return result.str.extract(f"(?:&|^){pl.escape_regex(key.get_constant('The query key'))}=([^&]*)")
