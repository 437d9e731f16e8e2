"""The version of each segment layout. docs/formats.md describes the layouts, and how to change one."""

# By segment label. Each increment needs an entry in `migrations.LAYOUT_MIGRATIONS`.
LAYOUT_VERSIONS = {
    "begun": 1,
    "broadcast": 1,
    "cells": 1,
    "held": 1,
    "pending": 1,
    "retained": 1,
    "run": 1,
    "source": 1,
    "splits": 1,
    "taken": 1,
    "time form": 1,
}


def get_layout_version(label: str) -> int:
    """Return the version that this release writes. A label that is not listed has never changed."""
    return LAYOUT_VERSIONS.get(label, 1)
