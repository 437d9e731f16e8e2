"""Generates random Python functions and inputs for the compiler's differential tests.

A function is `step(record, state)`. It returns `(result, new state)`, and can change `record` and `state` in place.
"""

import bisect
import dataclasses
import itertools
import linecache
import math
import random
import re
import struct
from collections import deque
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo


class Pair(NamedTuple):
    left: object
    right: object = 0


@dataclasses.dataclass
class Totals:
    count: object
    value: object = 0.0

    @property
    def doubled(self):
        return self.count * 2


def clamp_value(value, low=-5, *, high=100):
    if value < low:
        return low
    return high if value > high else value


GLOBALS = {
    **{
        item.__name__: item
        for item in (math, Pair, Totals, clamp_value, date, datetime, timedelta, dataclasses.replace)
    },
    **{item.__name__: item for item in (bisect, re, deque, dataclasses.asdict)},
    "UTC": UTC,
    "PARIS": ZoneInfo("Europe/Paris"),
    "RATES": {"a": 1.5, "é": 2, "": None},
    "SQUARES": {n: (n * n, str(n)) for n in range(-3, 12)},
    "WORDS": {"a", "b", "ab", "A", "x,y", "ß", "日本", "12", " a "},
    "LIMITS": [3, 1.5, -2, 7],
}

EDGE_VALUES = {
    "int": [0, 1, -1, 2, -2, 3, 5, -7, 10, 63, 64, 2**31, 2**53, 2**53 + 1, 2**62, 2**63 - 1, -(2**63), -(2**63) + 1],
    "float": [0.0, -0.0, 0.5, 1.5, 2.5, -0.5, -2.5, 0.125, 2.675, 1.005, 0.1, 1e16, 2.0**63, 1e308, 5e-324, 1.0, -3.0],
    "str": [
        "",
        "a",
        "b",
        "ab",
        "A",
        "é",
        "ß",
        "日本",
        "a,b,,c",
        " a  b\tc ",
        "12",
        "-3",
        "1.5",
        "x,y",
        "İ",
        "a😀b",
        "\0",
        "a\u2003b",
    ],
    "bool": [True, False],
    "time": [datetime(1, 1, 1), datetime(9999, 12, 31, 23, 59, 59), datetime(1969, 12, 31, 23, 59, 59, 999999)],
}
NON_FINITE = [math.nan, -math.nan, math.inf, -math.inf]
FIELD_TYPES = ["int", "int", "float", "float", "str", "str", "bool", "time"]

# `{number}` is an int or a float, and `{any}` has any type.
EXPRESSIONS = {
    "int": """{int} + {int}; {int} - {int}; {int} * {int}; {int} // {int}; {int} % {int}; {int} // 10; {int} % -3
        -{int}; ~{int}; abs({int}); {int} & {int}; {int} | {bool}; {int} ^ {int}; {int} << {small}; {int} >> {small}
        {int} ** 2
        {int} ** {small}; int({float}); int({str}); round({float}); round({int}, -1); len({str}); math.floor({number})
        math.ceil({number}); math.trunc({float}); {bool} + {bool}; divmod({int}, {int})[{small} % 2]; {str}.find({str})
        {str}.count({str}); len({str}.split({str})); len({str}.split()); {time}.hour; {time}.weekday(); {time}.month
        ({time} - {time}).days; ({time} - {time}).seconds; SQUARES[{small}][0]; SQUARES.get({number}, (0, ''))[0]
        sum(n * {int} for n in range({small})); sum([{int}, {bool}, {int}]); Totals({int}).doubled; ord({str}[0])
        len(range({small}, {small}, {small})); {time}.microsecond
        [{number}, {int}].count({any}); ({int}, 1).index({number}); {time}.replace(tzinfo=UTC).astimezone(PARIS).hour
        bisect.bisect((-2, 0.5, 3, 3), {number}); bisect.bisect_left(LIMITS, {number})
        len([n for n in ({int}, {int}) if n > {int}])""",
    "float": """{float} + {number}; {number} - {float}; {float} * {number}; {number} / {number}; {float} // {number}
        {number} % {float}; {float} ** {small}; {float} ** 0.5; {int} ** -1; -{float}; abs({float}); float({int})
        float({str}); round({float}, 2); round({float}, {small}); round({float} / 8, 2); math.sqrt({number})
        math.log({number}); math.exp({number}); math.sin({number}); math.log10({number}); math.log2({number})
        math.cos({float}); math.tanh({float}); math.atan2({number}, {number}); math.hypot({number}, {number})
        math.radians({number}); math.degrees({number}); math.fabs({number}); math.copysign(1, {float})
        {float} * {float} + {float}; sum(({number}, {float}, {number}, {float})); ({time} - {time}).total_seconds()
        {time}.replace(tzinfo=UTC).timestamp(); math.asin({float}); math.expm1({float}); math.log({number}, 2)""",
    "number": """{int}; {float}; min({number}, {number}); max({number}, {number}, {number}); clamp_value({number})
        clamp_value({number}, high={number}); RATES.get({str}, 1); LIMITS[{small}]; {number} + {number}
        {number} * {number}
        sorted([{number}, {number}, {number}], reverse={bool})[1]; sorted([({int}, 1), ({int}, {int})])[0][1]
        sorted(({number}, {number}), key=abs)[0]; next((n for n in ({number}, {number}) if n > 0), 0)
        max([{number}, {number}], key=abs); Pair({number}).left; Pair({int}, {float})[{small}]; {number} or {number}""",
    "small": "{int} % 4; {int} % 7 - 3; len({str}); 2; -1",
    "str": """{str} + {str}; {str}.lower(); {str}.upper(); {str}.strip(); {str}.title(); {str}[{small}]; {str}[{small}:]
        {str}[:{small}]; {str}[{small}:{small}]; {str}[::-1]; {str}.replace({str}, {str}); str({any}); repr({any})
        f'{{{int}}}:{{{str}}}'; f'{{{number}:.2f}}'; f'{{{float}:.1f}}'; f'{{{int}:04d}}'
        f'{{{any}!r:>6}}'; '%s-%d' % ({any}, {int}); {str} * {small}
        {str}.split(',')[{small}]; {str}.split()[{small}]; {str}.split({str}, {small})[-1]; {str}.partition({str})[2]
        {str}.join({str}.split()[1:]); ''.join(c for c in {str} if c != 'a'); {str}.rsplit(',', 1)[{small}]
        '-'.join([{str}, {str}]); max({str}, {str}); {time}.isoformat(); {time}.strftime('%H:%M'); {str} or {str}
        SQUARES.get({int}, (0, 'none'))[1]; '{{}} {{x}}'.format({any}, x={any}); str({time}.date())""",
    "bool": """{number} < {number}; {number} >= {number}; {number} == {number}; {int} <= {int} < {int}; {any} != {any}
        {str} < {str}; {str} == {str}; {str} in {str}; {str} in WORDS; {str} not in RATES; {number} in (1, 2.5, 3)
        {number} in [{number}, {number}]; {int} in range({small}, 9, 2); not {any}; bool({any}); {bool} and {bool}
        {bool} or {bool}; {any} is None; {any} is not True; {str}.startswith({str}); {str}.endswith(('a', 'b'))
        {str}.isdigit(); math.isnan({number}); math.isfinite({number}); isinstance({any}, int | str); {time} < {time}
        ({number}, {str}) < ({number}, {str}); Totals({int}, {number}) == Totals({int}, {number}); {any} in SQUARES
        any(c == 'a' for c in {str}); all(n > 0 for n in ({number}, {number})); {str} in {str}.split(',')""",
    "time": """{time} + timedelta(seconds={int}); {time} - timedelta(days={small}, hours={small}); max({time}, {time})
        {time} + timedelta(minutes={float}); {time}.replace(minute={small}, second=0); {time} + ({time} - {time}) // 3
        datetime.fromtimestamp({number}, UTC).replace(tzinfo=None); datetime.fromisoformat({time}.isoformat())""",
    "any": "{int}; {float}; {str}; {bool}; {number}; None; RATES.get({str}); {any} and {any}; {any} or {any}; "
    "(m := re.search('(a)?(b|[0-9]+)', {str})) and m[{small}]",
    "result": """{any}; {time}; ({any}, {any}); [{any}, {number}]; {{'a': {any}, 'b': ({time}, {str})}}
        Pair({any}, {any}); asdict(Totals([{any}], Totals({any})))
        [{int}, {any}, 3][{small} : {small}]
        Totals({any}); Pair({any})._replace(right={any}); record; state; (*record[:2], {any}); {time} - {time}""",
}
EXPRESSIONS = {
    kind: [form.strip() for form in text.replace("\n", ";").split(";")] for kind, text in EXPRESSIONS.items()
}

MATCH_FORMS = [
    ("{any}", ["0 | 1", "'a'", "None", "float()", "2 if {bool}", "int(x) | str(x) if x"]),
    ("({any}, {small})", ["(0, x) | (x, 0) if x", "[str(), *_]", "(*rest, 2) if rest[0]", "(_, _, _)"]),
    ("{str}.split(',')", ["[x] if x", "['a', *rest] if len(rest)", "[_, 'y']", "[]"]),
    ("Totals({any}, {small})", ["Totals(0 | None)", "Totals(x, value=2) if x", "Pair()", "[_, _]"]),
    ("state", ["{{'n': 0}}", "[x, *_] if x", "Pair(left=0)", "None", "{{'s': str()}}"]),
]
EXCEPT_CLAUSES = [
    "except ArithmeticError:",
    "except (TypeError, ZeroDivisionError) as error:",
    "except ValueError:",
    "except LookupError:",
    "except Exception:",
]

# Each has the initial state, the expression that reads a number from it, and statements that change it.
STATE_STYLES = [
    ("None", "(0 if state is None else state)", ["state = {number}", "state = None"]),
    ("(0, 0)", "state[1]", ["state = (state[0] + 1, {number})", "state = state[::-1]", "state = ({str}, state[1])"]),
    ("[0, 0.0]", "state[-1]", ["state[0] += {int}", "state[{small}] = {number}", "state = state[1:] + [{number}]"]),
    ("[]", "len(state)", ["state = (state + [{number}])[-3:]", "state.clear()", "del state[0]"]),
    ("[1]", "sum(state)", ["state.insert(0, {number}); del state[3:]", "state.sort(reverse={bool})", "state.pop()"]),
    ("deque(maxlen=3)", "max(state, default=0)", ["state.append({number})", "state.appendleft({int})", "state.pop()"]),
    ("{'n': 0}", "state['n']", ["state['n'] += {number}", "state['s'] = {str}", "state = {{**state, 'n': {int}}}"]),
    ("Totals(0)", "state.value", ["state.count += 1", "state.value = {number}", "state = replace(state, count={any})"]),
    ("Pair(0)", "state.left", ["state = state._replace(left={number})", "state = Pair({number}, {time})"]),
]


class FunctionGenerator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.initial_state, state_expression, self._state_updates = self.random.choice(STATE_STYLES)
        self._variables = {kind: [] for kind in EXPRESSIONS} | {"number": [state_expression]}
        for index, kind in enumerate(FIELD_TYPES):
            self._variables[kind].append(f"record[{index}]")
        self._variable_count = 0

    def generate_source(self):
        lines = self._generate_block(self.random.randint(0, 3), depth=0, is_in_loop=False)
        lines += [self._fill_template("return {result}, state", 3)]
        return "\n".join(
            ["def step(record, state):", *indent_lines(lines), f"def create_state(): return {self.initial_state}", ""]
        )

    def generate_records(self, count):
        """The type of one field can change in mid-stream."""
        choose, edge_ratio = self.random, self.random.choice([0.1, 0.5, 0.9])
        changed_field, changed_type = choose.randrange(2 * len(FIELD_TYPES)), choose.choice([*EDGE_VALUES, None, None])
        records = []
        for index in range(count):
            kinds = list(FIELD_TYPES)
            if changed_field < len(kinds) and index > count // 2 and choose.random() < 0.5:
                kinds[changed_field] = changed_type
            records.append(tuple(kind and self._generate_value(kind, edge_ratio) for kind in kinds))
        return records

    def _generate_value(self, kind, edge_ratio):
        choose = self.random
        if kind in ("str", "bool") or choose.random() < edge_ratio:
            return choose.choice(EDGE_VALUES[kind] + NON_FINITE * (kind == "float"))
        if kind == "time":
            return datetime(2024, 2, 28) + timedelta(microseconds=choose.randrange(-(10**13), 10**13))
        if kind == "int":
            return choose.randint(-(limit := 10 ** choose.choice([1, 1, 3, 9])), limit)
        return choose.choice([choose.uniform(-100, 100), choose.randint(-9999, 9999) / 1000, choose.random()])

    def _fill_template(self, template, depth):
        generator = self

        class Operands(dict):
            def __missing__(self, kind):
                return generator._generate_expression(kind, depth - 1)

        return template.format_map(Operands())

    def _generate_expression(self, kind, depth):
        choose = self.random
        if kind in EDGE_VALUES and (depth <= 0 or choose.random() < 0.25):
            if kind == "time" or choose.random() < 0.75:
                return choose.choice(self._variables[kind])
            return f"({choose.choice(EDGE_VALUES[kind])!r})"
        if kind in ("number", "any") and (depth <= 0 or choose.random() < 0.3):
            options = [
                *self._variables["number"],
                *self._variables[kind],
                *self._variables[choose.choice(["int", "float"])],
            ]
            return choose.choice(options)
        if choose.random() < 0.08 and depth > 0:
            return self._fill_template(f"({{{kind}}} if {{bool}} else {{{kind}}})", depth)
        template = choose.choice(EXPRESSIONS[kind])
        if kind == "result" and choose.random() < 0.01:  # Rarely, because an unrolled loop is slow to compile.
            template = "[len(word) for word in {str}.split(',') if word][-2:]"
        return f"({self._fill_template(template, depth + (kind == 'result' or template[1:-1] in EXPRESSIONS))})"

    def _generate_block(self, count, depth, is_in_loop):
        return [line for _ in range(count) for line in self._generate_statement(depth, is_in_loop)]

    def _generate_statement(self, depth, is_in_loop):
        choose, fill = self.random, lambda template: self._fill_template(template, 2)
        body_indices = itertools.count()

        def generate_body(in_loop=is_in_loop):
            """Only the first body of a statement can be long or nested, which bounds the time to compile it."""
            is_first = next(body_indices) == 0
            outer_variables = {kind: list(names) for kind, names in self._variables.items()}
            lines = self._generate_block(choose.randint(1, 1 + is_first), depth + 1 if is_first else 2, in_loop)
            if choose.random() < 0.9:  # Otherwise later code can read a variable that is unbound.
                self._variables = outer_variables
            return indent_lines(lines)

        forms = ["assign"] * 3 + ["state"] * 3 + ["if", "if", "for", "while", "match", "try", "try"] * (depth < 2)
        match choose.choice(forms + ["exit"] * 2 * (depth > 0)):
            case "assign":
                kind = choose.choice(["int", "float", "str", "bool", "number", "any"])
                value, names = (
                    self._generate_expression(kind, 2),
                    [name for name in self._variables[kind] if name[0] == "v"],
                )
                if not names or choose.random() < 0.3:
                    self._variable_count += 1
                    self._variables[kind].append(name := f"v{self._variable_count}")
                    return [f"{name} = {value}"]
                return [f"{choose.choice(names)} {choose.choice(['=', '+='])} {value}"]
            case "state":
                return [fill(choose.choice(self._state_updates))]
            case "if":
                return [
                    fill("if {bool}:"),
                    *generate_body(),
                    *(["else:", *generate_body()] if choose.random() < 0.5 else []),
                ]
            case "for":
                kind, iterable = choose.choice(
                    [
                        ("int", "range({small})"),
                        ("int", "range(2)"),
                        ("number", "({int}, {float})"),
                        ("str", "{str}.split()"),
                        ("str", "{str}[:3]"),
                    ]
                )
                header = fill(f"for item{depth} in {iterable}:")
                self._variables[kind].append(f"item{depth}")
                body = generate_body(True)
                self._variables[kind].remove(f"item{depth}")
                return [header, *body, *(["else:", *generate_body()] if choose.random() < 0.2 else [])]
            case "while":
                return [
                    fill(f"count{depth} = {{small}}"),
                    f"while count{depth} > 0:",
                    f"    count{depth} -= 1",
                    *generate_body(True),
                ]
            case "match":
                subject, patterns = choose.choice(MATCH_FORMS)
                headers = [fill(f"case {pattern}:") for pattern in (*choose.sample(patterns, 2), "_")]
                cases = [line for header in headers for line in (header, *generate_body())]
                return [fill(f"match {subject}:"), *indent_lines(cases)]
            case "try":
                lines = ["try:", *generate_body()]
                for clause in [*choose.sample(EXCEPT_CLAUSES, choose.randint(1, 2)), *["else:"] * choose.randint(0, 1)]:
                    lines += [clause, *generate_body()]
                return lines
        exits = [
            "return {result}, state",
            "raise KeyError({int})",
            "assert {bool}",
            *["break", "continue"] * 2 * is_in_loop,
        ]
        return [fill("if {bool}:"), f"    {fill(choose.choice(exits))}"]


def indent_lines(lines):
    return [f"    {line}" for line in lines]


def load_source(source):
    """Execute `source` so that its functions can be compiled, and return its globals."""
    path = "<random function>"
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    exec(compile(source, path, "exec"), namespace := {"__name__": "random_function", **GLOBALS})
    return namespace


def describe_exactly(value):
    """Return a value that is equal only for identical types and bits."""
    if type(value) is float:
        return float, struct.pack("d", value)
    if isinstance(value, deque):
        return deque, value.maxlen, describe_exactly(list(value))
    if isinstance(value, tuple | list):
        return type(value), [describe_exactly(item) for item in value]
    if isinstance(value, dict | Totals):
        return type(value), describe_exactly(list((value if isinstance(value, dict) else vars(value)).items()))
    return type(value), repr(value)
