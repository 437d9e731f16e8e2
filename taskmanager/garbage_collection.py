"""Collects a worker's reference cycles by memory growth, because Python's thresholds count objects and not bytes."""

import gc
import threading
import time

from tidegate.state.process_memory import read_resident_bytes, release_free_memory

_POLL_INTERVAL_SECONDS = 0.02
_MIN_GROWTH_BYTES = 16 << 20


def enable_garbage_collection() -> None:
    gc.freeze()
    gc.set_threshold(200_000, 20, 100)  # A batch allocates thousands of objects, nearly all freed with the batch.
    gc.enable()


def start_garbage_collector(memory_budget: int) -> None:
    threading.Thread(target=_collect_on_growth, args=(memory_budget,), name="tidegate-gc", daemon=True).start()


def _collect_on_growth(memory_budget: int) -> None:
    """A full collection traverses all state, so it runs only when memory has doubled, which amortizes its cost."""
    growth_bytes = max(memory_budget // 4, _MIN_GROWTH_BYTES)
    initial_bytes = trimmed_bytes = young_baseline = full_baseline = read_resident_bytes()
    while True:
        time.sleep(_POLL_INTERVAL_SECONDS)
        if (resident_bytes := read_resident_bytes()) > young_baseline + growth_bytes:
            is_full = resident_bytes > 2 * full_baseline + growth_bytes
            if gc.collect(2 if is_full else 1):
                release_free_memory()
            young_baseline = read_resident_bytes()
            full_baseline = young_baseline if is_full else full_baseline
        # Polars has an allocator of its own, which cannot reuse the memory that Python has freed.
        trimmed_bytes = min(trimmed_bytes, resident_bytes)
        if resident_bytes > max(initial_bytes + memory_budget + growth_bytes, trimmed_bytes + growth_bytes // 2):
            release_free_memory()
            trimmed_bytes = read_resident_bytes()
