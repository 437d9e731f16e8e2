"""Groups steps into chains, each of which runs as one subtask on every worker, and sources into source groups."""

from collections.abc import Sequence

from tidegate.runtime.job_graph import Chain, Step


def build_chains(steps: Sequence[Step]) -> list[Chain]:
    """A step joins the chain of its input, unless it has several inputs or its input is shuffled."""
    chains: list[list[Step]] = []
    chain_by_step: dict[str, list[Step]] = {}
    for step in steps:
        if len(step.inputs) == 1 and step.inputs[0].routing == "forward":
            chain = chain_by_step[step.inputs[0].source]
        else:
            chains.append(chain := [])
        chain.append(step)
        chain_by_step[step.name] = chain
    return [Chain(tuple(chain)) for chain in chains]


def find_source_groups(steps: Sequence[Step]) -> list[set[str]]:
    """Return the sets of sources that feed a common step. The job manager aligns the watermarks within each set."""
    sources_by_step: dict[str, set[str]] = {}
    groups: list[set[str]] = []
    for step in steps:
        sources = set[str]().union(*(sources_by_step[edge.source] for edge in step.inputs)) or {step.name}
        sources_by_step[step.name] = sources
        merged_group = sources.union(*(group for group in groups if group & sources))
        groups = [*(group for group in groups if not group & sources), merged_group]
    return groups
