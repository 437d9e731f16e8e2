"""The logical plan, the optimizer rules, and lowering to the physical plan. See docs/architecture.md."""
