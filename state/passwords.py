"""Recognizes passwords in text that is stored or displayed: step names, errors, tracebacks and logs."""

import re

_PASSWORD_PATTERNS = (
    re.compile(r"(://[^\s/:@]{0,200}:)[^\s/]{1,500}(?=@)"),
    re.compile(r"""(?i)((?:password|secret|api_key)["']?\s?[=:]\s?(["']))(?:(?!\2).){1,500}(?=\2)"""),
    re.compile(r"""(password=)[^\s&;,()"']++(?!\()"""),  # In a query or a libpq string. A call is not a value.
)


def mask_passwords(text: str) -> str:
    """Replace each password in a URL, a connection string or a string literal with a password's name by asterisks.

    >>> mask_passwords("redis://:p@ss@host:1/0, dbname=a password=b, {'sasl.password': 'c d'}")
    "redis://:***@host:1/0, dbname=a password=***, {'sasl.password': '***'}"
    >>> mask_passwords('http://host:80/a@b, password=tg.Env("NAME")')
    'http://host:80/a@b, password=tg.Env("NAME")'
    """
    for pattern in _PASSWORD_PATTERNS:
        text = pattern.sub(r"\1***", text)
    return text
