"""The logical node types. Each subclasses `LogicalNode` and has one case in `lowering.choose_operator`."""
