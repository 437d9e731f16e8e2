"""The physical plan: the operator of each step, and the chains that run them."""

import hashlib
import os
import sys
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from tidegate.connectors.files.json import JsonSink
from tidegate.connectors.files.sink import FileSink
from tidegate.connectors.memory import CollectSink, ListSource
from tidegate.planner.digests import compute_connector_digest, compute_node_digest
from tidegate.planner.logical import LogicalPlan, list_upstream_nodes
from tidegate.planner.nodes.connectors import Scan, Sink
from tidegate.planner.state_descriptions import describe_stateful_steps
from tidegate.runtime.job_graph import Chain, Step, StepKind
from tidegate.runtime.sink import Sink as SinkConnector
from tidegate.runtime.source import Source
from tidegate.runtime.wire.code_bundle import ExecutablePlan, bundle_code
from tidegate.runtime.wire.messages import JobConfig, JobSpec


@dataclass(frozen=True)
class PhysicalOperator:
    """The operator that runs a node. The fields that `Step` also has mean the same."""

    factory: partial[Any]  # An operator class and its arguments, except for the context.
    kind: StepKind = "transform"
    definition: str = ""
    is_columnar: bool = False
    wrappers: tuple[partial[Any], ...] = ()  # Each encloses the previous operator, and receives it as `create_inner`.

    def build_factory(self) -> partial[Any]:
        return reduce(lambda inner, wrapper: partial(wrapper, create_inner=inner), self.wrappers, self.factory)

    @property
    def class_names(self) -> list[str]:
        """The class of the operator, and then those of its wrappers."""
        factories: list[Any] = [self.factory, *self.wrappers]  # mypy types a `partial` attribute as a bound method.
        return [factory.func.__name__ for factory in factories]


@dataclass(frozen=True)
class PhysicalPlan:
    logical_plan: LogicalPlan  # The plan that was lowered.
    steps: list[Step]  # Each after its inputs.
    operators: dict[str, PhysicalOperator]  # By step name.
    chains: list[Chain]
    source_groups: list[set[str]]

    def list_appending_connectors(self) -> list[tuple[Source[Any], SinkConnector[Any], set[str]]]:
        """Pair each sink that a rerun would add to with each of its sources, and add both step names.

        A file sink refuses a rerun itself.
        """
        return [
            (upstream.source, node.sink, {upstream.name, node.name})
            for node in self.logical_plan.nodes
            if isinstance(node, Sink) and not isinstance(node.sink, FileSink | CollectSink)
            for upstream in list_upstream_nodes([node])
            if isinstance(upstream, Scan)
        ]


def build_job_spec(
    job_name: str, plan: PhysicalPlan, config: JobConfig, secret: bytes
) -> tuple[JobSpec, ExecutablePlan]:
    """Return the plain data for the job manager, and the operator factories that it carries in pickled form."""
    executable = ExecutablePlan(
        {name: operator.build_factory() for name, operator in plan.operators.items()}, partial(JsonSink, marker=False)
    )
    code_bundle, code_digest = bundle_code(executable, secret)
    script = getattr(sys.modules["__main__"], "__file__", None)
    script = os.path.realpath(script) if script else ""
    spec = JobSpec(
        *(job_name, config, plan.steps, code_bundle, _compute_fingerprint(plan.logical_plan, code_digest, script)),
        chains=plan.chains,
        source_groups=plan.source_groups,
        stateful_steps=describe_stateful_steps(plan.logical_plan),
        script=script,
        connector_digests={
            node.name: compute_connector_digest(node.source if isinstance(node, Scan) else node.sink, secret)
            for node in plan.logical_plan.nodes
            if isinstance(node, Scan | Sink)
        },
    )
    return spec, executable


def _compute_fingerprint(plan: LogicalPlan, code_digest: str, script: str) -> str:
    """A script's variables follow from its source and arguments, or vary between runs. A notebook has only them."""
    steps = [(node.name, compute_node_digest(node, includes_variables=not script)) for node in plan.nodes]
    edges = [(edge.node.name, edge.output_tag, edge.input_index) for node in plan.nodes for edge in node.inputs]
    inputs = [
        node.source.compute_digest() if isinstance(node.source, ListSource) else node.splits
        for node in plan.nodes
        if isinstance(node, Scan)
    ]
    return hashlib.sha256(repr((code_digest, script, sys.argv[1:], steps, edges, inputs)).encode()).hexdigest()
