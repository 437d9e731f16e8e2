"""Native functions that parse the plain spellings of values. `library` defines the representation of a string.

They reject any other, such as a plus sign or a leading zero, whose meaning the caller's general parser decides.
"""

from tidegate.compiler.backend.library import get_byte_count
from tidegate.compiler.backend.primitives import (
    PyOS_string_to_double,
    allocate_words,
    count_leading_zeros,
    load_byte,
    load_word,
    store_word,
    to_float_bits,
)

INTEGER, FLOAT, BOOLEAN, LOCAL_DATETIME, ZONED_DATETIME = range(5)
REJECTED = 1 - 2**63

_ZERO, _MINUS, _PLUS, _DOT, _COLON, _SPACE, _T, _Z = b"0-+.: TZ"
_LOWER_CASE = 0x20202020
_TRUE, _FALS, _E = (int.from_bytes(text, "little") for text in (b"true", b"fals", b"e"))
_MAX_MANTISSA = 10**17  # One more digit fits in 63 bits.
_MAX_POWER_OF_FIVE = 5**25
_MAX_SAFE_INTEGER_BITS = (1023 + 53) << 52  # The float 2**53, from which integers are rounded.
_DAYS_IN_MONTH = sum((days - 28) << 2 * month for month, days in enumerate((31, 28, *[31, 30, 31, 30, 31] * 2), 1))
_DAYS_BEFORE_EPOCH = 719_468  # Since 1 March of the year 0.


def parse_texts(kind: int, texts: int, text_count: int, values: int) -> int:
    """Return the number of empty texts, or -1 if one is rejected.

    Unless the texts are times, each must have 8 readable bytes before it, and a delimiter after it.
    """
    index = 0
    empty_count = 0
    while index < text_count:
        start = load_word(texts, index) >> 16
        stop = start + get_byte_count(load_word(texts, index))
        value = 0
        if start == stop:
            empty_count += 1
        elif kind == INTEGER:
            value = parse_integer(start, stop)
        elif kind == FLOAT:
            value = parse_float(start, stop)
        elif kind == BOOLEAN:
            value = parse_boolean(start, stop)
        else:
            value = parse_datetime(start, stop, kind == ZONED_DATETIME)
        if value == REJECTED:
            return -1
        store_word(values, index, value)
        index += 1
    return empty_count


def parse_digits(start: int, digit_count: int) -> int:
    return parse_lanes(load_word(start + digit_count - 8, 0), digit_count)


def parse_lanes(word: int, digit_count: int) -> int:
    """Parse the last 1 to 8 bytes of `word` at once. Return -1 if one is not a digit."""
    shift = 64 - 8 * digit_count
    lanes = (word ^ 0x3030303030303030) >> shift << shift
    if (lanes + 0x7676767676767676 | lanes) & 0x8080808080808080:
        return -1
    lanes = lanes * (10 << 8 | 1) >> 8 & 0x00FF00FF00FF00FF
    lanes = lanes * (100 << 16 | 1) >> 16 & 0x0000FFFF0000FFFF
    return lanes * (10_000 << 32 | 1) >> 32


def is_digit(byte: int) -> int:
    return (byte - _ZERO & 255) < 10


def parse_integer(start: int, stop: int) -> int:
    is_negative = load_byte(start, 0) == _MINUS
    start += is_negative
    if start == stop or stop - start > 18 or (load_byte(start, 0) == _ZERO) & (stop - start > 1):
        return REJECTED
    value = 0
    while start < stop:
        digit_count = (stop - start - 1 & 7) + 1
        digits = parse_digits(start, digit_count)
        if digits < 0:
            return REJECTED
        value = value * 100_000_000 + digits
        start += digit_count
    return (value ^ -is_negative) + is_negative


def parse_float(start: int, stop: int) -> int:
    """Return the float's bits."""
    is_negative = load_byte(start, 0) == _MINUS
    start += is_negative
    if start == stop or not is_digit(load_byte(start, 0)):
        return REJECTED
    if load_byte(start, 0) == _ZERO and is_digit(load_byte(start, 1)):
        return REJECTED
    address = start
    mantissa = 0
    while address < stop and is_digit(load_byte(address, 0)) and mantissa < _MAX_MANTISSA:
        mantissa = mantissa * 10 + load_byte(address, 0) - _ZERO
        address += 1
    divisor = 1
    scale = 0
    if address < stop and load_byte(address, 0) == _DOT:
        address += 1
        while address < stop and is_digit(load_byte(address, 0)) and mantissa < _MAX_MANTISSA:
            if divisor > _MAX_POWER_OF_FIVE:
                return REJECTED
            mantissa = mantissa * 10 + load_byte(address, 0) - _ZERO
            divisor *= 5
            scale += 1
            address += 1
    bits = divide_to_float(mantissa, divisor, scale)
    if address < stop:
        bits = parse_any_float(start, stop)
    if bits >= _MAX_SAFE_INTEGER_BITS:
        return REJECTED
    return bits | is_negative << 63


def divide_to_float(dividend: int, divisor: int, exponent: int) -> int:
    """Return the bits of the float that is nearest to `dividend / divisor / 2**exponent`."""
    if not dividend:
        return 0
    quotient = dividend // divisor
    remainder = dividend % divisor
    while remainder and quotient < 1 << 55:
        shift = count_leading_zeros(quotient | divisor) - 1
        quotient = quotient << shift | (remainder << shift) // divisor
        remainder = (remainder << shift) % divisor
        exponent += shift
    return to_float_bits(quotient | (remainder != 0)) - (exponent << 52)  # The last bit only breaks a tie.


def parse_any_float(start: int, stop: int) -> int:
    """The text starts with a digit, so CPython sets no exception."""
    end = allocate_words(1)
    bits = PyOS_string_to_double(start, end, 0)
    if load_word(end, 0) != stop:
        return _MAX_SAFE_INTEGER_BITS
    return bits


def parse_boolean(start: int, stop: int) -> int:
    if stop - start < 4:
        return REJECTED
    prefix = load_word(start - 4, 0) >> 32 | _LOWER_CASE
    is_true = (stop - start == 4) & (prefix == _TRUE)
    if is_true | (stop - start == 5) & (prefix == _FALS) & (load_byte(stop, -1) | 0x20 == _E):
        return is_true
    return REJECTED


def parse_datetime(start: int, stop: int, has_zone: int) -> int:
    """Parse ISO 8601 with seconds and at most 6 fraction digits, to microseconds since the epoch."""
    if stop - start < 19 or (load_byte(start, 10) != _T and load_byte(start, 10) != _SPACE):
        return REJECTED
    offset_minutes = 0
    if has_zone and load_byte(stop, -1) == _Z:
        stop -= 1
    elif has_zone:
        stop -= 6
        offset_minutes = parse_minutes(stop + 1, 20)
        if offset_minutes < 0 or (load_byte(stop, 0) != _PLUS and load_byte(stop, 0) != _MINUS):
            return REJECTED
        offset_minutes *= 1 - 2 * (load_byte(stop, 0) == _MINUS)
    microseconds = 0
    if stop - start != 19:
        if stop - start < 21 or stop - start > 26 or load_byte(start, 19) != _DOT:
            return REJECTED
        microseconds = parse_digits(start + 20, stop - start - 20)
        while stop - start < 26:
            microseconds *= 10
            stop += 1
    days = parse_date(start)
    minutes = parse_minutes(start + 11, 24)
    seconds = parse_digits(start + 17, 2)
    if days | minutes | seconds | microseconds < 0 or seconds > 59 or load_byte(start, 16) != _COLON:
        return REJECTED
    return (((days - _DAYS_BEFORE_EPOCH) * 1440 + minutes - offset_minutes) * 60 + seconds) * 1_000_000 + microseconds


def parse_minutes(start: int, hour_limit: int) -> int:
    """Parse hh:mm, or return -1."""
    hours = parse_digits(start, 2)
    minutes = parse_digits(start + 3, 2)
    if hours | minutes < 0 or hours >= hour_limit or minutes > 59 or load_byte(start, 2) != _COLON:
        return -1
    return hours * 60 + minutes


def parse_date(start: int) -> int:
    """Parse yyyy-mm-dd to days since 1 March of the year 0, or return -1."""
    year = parse_lanes(load_word(start, 0) << 32, 4)
    month = parse_lanes(load_word(start, 0) << 8, 2)
    day = parse_digits(start + 8, 2)
    if year < 1000 or month < 1 or month > 12 or load_byte(start, 4) != _MINUS or load_byte(start, 7) != _MINUS:
        return -1
    leap_day_count = 0
    if month == 2:
        leap_day_count = (year % 4 == 0) - (year % 100 == 0) + (year % 400 == 0)
    if day < 1 or day > 28 + (_DAYS_IN_MONTH >> 2 * month & 3) + leap_day_count:
        return -1
    year -= month < 3
    return year * 365 + year // 4 - year // 100 + year // 400 + (153 * ((month + 9) % 12) + 2) // 5 + day - 1
