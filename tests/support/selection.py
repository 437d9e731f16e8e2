"""A pytest plugin that keeps the default run short. `--exhaustive` runs every test."""

from collections import Counter

_CACHE_KEY = "tidegate/skipped"


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the slow tests and every sampled case")
    parser.addoption("--remaining", action="store_true", help="run what the previous default run skipped or left out")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: run only with --exhaustive, or if named on the command line")
    config.addinivalue_line("markers", "sampled(n): by default, run one of every n cases")


def pytest_collection_modifyitems(config, items):
    if config.getoption("exhaustive") or config.getoption("keyword") or any("::" in path for path in config.args):
        return
    default_items = set(iter_default_items(items))
    selected_items = default_items
    if config.getoption("remaining"):
        skipped_ids = tuple(config.cache.get(_CACHE_KEY, []))  # A skipped module's id is a prefix of its tests' ids.
        selected_items = {item for item in items if item not in default_items or item.nodeid.startswith(skipped_ids)}
    config.hook.pytest_deselected(items=[item for item in items if item not in selected_items])
    items[:] = [item for item in items if item in selected_items]


def iter_default_items(items):
    """The choice among `n` consecutive cases rotates, so that every value of the last parameter is used."""
    case_counts = Counter()
    for item in items:
        if marker := item.get_closest_marker("sampled"):
            [group_size], function_id = marker.args, item.nodeid.partition("[")[0]
            group_index, offset = divmod(case_counts[function_id], group_size)
            case_counts[function_id] += 1
            if offset == (group_index + 1) % group_size:
                yield item
        elif not item.get_closest_marker("slow"):
            yield item


def pytest_terminal_summary(terminalreporter, config):
    if cache := getattr(config, "cache", None):
        cache.set(_CACHE_KEY, [report.nodeid for report in terminalreporter.stats.get("skipped", [])])
