"""docs/reference.md lists every public name, method and command, with signatures that match the code."""

import inspect
import re
from annotationlib import Format

import click
import pytest

import tidegate as tg
from support.cluster import ROOT
from tidegate.api.joins import IntervalJoined, JoinedStreams, JoinedWindows
from tidegate.cli.main import main

PAGE = (ROOT / "docs/reference.md").read_text()
SECTIONS = dict(re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", PAGE, re.MULTILINE))
JOINS = [JoinedStreams, JoinedWindows, IntervalJoined]


def format_signature(name, function):
    """Return the signature of `function` in the page's format: with defaults and without annotations."""
    parameters = inspect.signature(function, annotation_format=Format.STRING).parameters.values()
    signature = inspect.Signature(
        [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    )
    return f"`{name}{signature}`".replace("'", '"')


def iter_commands(group, prefix=""):
    for name, command in group.commands.items():
        yield from (
            iter_commands(command, f"{name} ") if isinstance(command, click.Group) else [(prefix + name, command)]
        )


def test_every_public_name_is_documented_with_its_arguments():
    def is_documented(name):
        return format_signature(name, getattr(tg, name)) in PAGE if f"`{name}(" in PAGE else f"`{name}`" in PAGE

    assert [name for name in tg.__all__ if not is_documented(name)] == []
    assert [name for name in tg.testing.__all__ if f"`{name}`" not in PAGE] == []


@pytest.mark.parametrize(
    "stream_class", [tg.Job, tg.Stream, tg.KeyedStream, tg.WindowedStream, tg.ConnectedStreams, *JOINS]
)
def test_every_method_is_in_its_section_with_its_arguments(stream_class):
    section = SECTIONS["Joins" if stream_class in JOINS else stream_class.__name__]
    calls = [
        format_signature(name, method)
        for name, method in inspect.getmembers(stream_class, callable)
        if not name.startswith("_")
    ]

    assert calls
    assert [call for call in calls if call not in section] == []


def test_every_command_is_documented_with_its_flags():
    rows = re.findall(r"^\| `([a-z][a-z -]*[a-z])[^|]*\|([^|]*)\|", SECTIONS["Commands"], re.MULTILINE)

    assert {name: set(re.findall(r"`(.*?)`", flags)) for name, flags in rows} == {
        name: {parameter.opts[0] for parameter in command.params if isinstance(parameter, click.Option)}
        for name, command in iter_commands(main)
    }
