"""Random functions give CPython's results and state, bit for bit, and leave each record that raises to CPython.

For a long run, set TIDEGATE_TEST_FUNCTION_SEEDS to a range such as 0:100000.
"""

import copy
import gc
import os
from collections import Counter

import numpy as np
import pytest

from support.random_functions import FunctionGenerator, describe_exactly, load_source
from tidegate.compiler.columns import pack_integers, pack_values
from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.frontend.kernel_tracer import emit_value, read_input, read_state, write_state
from tidegate.compiler.kernel import KernelInvocation, compile_kernel
from tidegate.compiler.shapes import INT, unify_shapes
from tidegate.compiler.state_table import KEY, StateTable

SEEDS = range(*map(int, os.environ.get("TIDEGATE_TEST_FUNCTION_SEEDS", "0:80").split(":")))
RECORD_COUNT = 40


def run_in_cpython(step, create_state, records):
    """Return the state before each record, and each (result, new state) or exception."""
    state, states, outcomes = create_state(), [], []
    for record in records:
        states.append(state)
        try:
            outcomes.append(step(record, copy.deepcopy(state)))
            state = copy.deepcopy(outcomes[-1][1])
            pack_values([state])
        except UnsupportedCodeError:
            state = create_state()
        except Exception as error:
            outcomes.append(error)
    return states, outcomes


def compare_with_cpython(seed, counts):
    generator = FunctionGenerator(seed)
    namespace = load_source(source := generator.generate_source())
    step, records = namespace["step"], generator.generate_records(RECORD_COUNT)
    states, outcomes = run_in_cpython(step, namespace["create_state"], records)

    def process_record():
        result, state = step(read_input("record"), read_state("state"))
        emit_value("result", result)
        write_state("state", state)

    try:
        packed_records, packed_states = pack_values(records), pack_values(states)
        variables = {KEY: INT, "state": unify_shapes([packed_states.shape])}
        kernel = compile_kernel(process_record, {"record": packed_records.shape}, variables)
    except UnsupportedCodeError as error:
        counts[f"unsupported: {error.args[0]}"] += 1
        return
    counts["compiled functions"] += 1
    table = StateTable(kernel.signature.state)
    slots = table.find_slots(pack_integers(np.arange(RECORD_COUNT)))
    table.write_variable("state", slots, packed_states)
    invocation, results, start = KernelInvocation(kernel, {"record": packed_records}, table, slots), {}, 0
    while start < RECORD_COUNT:
        run = invocation.run(start, RECORD_COUNT)
        assert run.outputs["result"].record_indices.tolist() == list(range(start, run.stop))
        results.update(enumerate(run.outputs["result"].values.to_list(), start))
        start = run.stop + run.is_abandoned
    for index, new_state in enumerate(table.read_variable("state", slots).to_list()):
        actual, expected = (
            ((results[index], new_state), outcomes[index]) if index in results else (new_state, states[index])
        )
        assert describe_exactly(actual) == describe_exactly(expected), (
            f"{actual} != {expected!r}: seed {seed}, record {records[index]}, state {states[index]}\n{source}"
        )
        counts[
            "compiled" if index in results else "raised" if isinstance(outcomes[index], Exception) else "abandoned"
        ] += 1


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
@pytest.mark.timeout(0 if len(SEEDS) > 1000 else 300)
def test_random_functions_match_cpython():
    counts = Counter()
    gc.freeze()  # A symbolic evaluation creates many cycles, and each collection would also scan pytest's objects.
    try:
        for seed in SEEDS:
            compare_with_cpython(seed, counts)
    finally:
        gc.unfreeze()
    print(*(f"{count:8} {name}" for name, count in counts.most_common()), sep="\n")

    assert counts["compiled functions"] > 0.7 * len(SEEDS)
    assert counts["compiled"] > 5 * counts["abandoned"] > 0
    assert counts["raised"] > 0
