"""A deterministic simulator: the real state machines, on a virtual clock, a faulty network and a faulty disk.

baseline = simulate_job(job, plan, directory / "baseline")
faults = draw_faults(7, baseline.injection_point_counts, count=4)
faulty = simulate_job(job, plan, directory / "faulty", seed=7, faults=faults)
"""

from tidegate.cluster.simulation.faults import FAULT_KINDS, Fault, draw_faults
from tidegate.cluster.simulation.run import SimulationResult, SimulationTimeoutError, simulate_job
from tidegate.cluster.simulation.scheduler import SimulatedLatencies

__all__ = [
    "FAULT_KINDS",
    "Fault",
    "SimulatedLatencies",
    "SimulationResult",
    "SimulationTimeoutError",
    "draw_faults",
    "simulate_job",
]
