"""Path conditions as binary decision diagrams. They are canonical, so an infeasible path is recognized as FALSE."""

from tidegate.compiler.errors import UnsupportedCodeError
from tidegate.compiler.ir import Node, Program

type Predicate = int  # An index in `Predicates._decisions`.

FALSE, TRUE = 0, 1
_MAX_CACHED_RESULTS = 200_000


class Predicates:
    """The newest variable is at the root, so that extending a path condition adds only one decision."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._variables: list[Node] = []
        self._variable_indices: dict[Node, int] = {}
        self._decisions = [(-1, FALSE, FALSE), (-1, TRUE, TRUE)]  # (variable index, if true, if false)
        self._decision_indices: dict[tuple[int, Predicate, Predicate], Predicate] = {}
        self._results: dict[tuple[Predicate, Predicate, Predicate], Predicate] = {}
        self._nodes = {FALSE: program.add_constant(False), TRUE: program.add_constant(True)}

    def from_node(self, node: Node) -> Predicate:
        if node not in self._variable_indices:
            self._variable_indices[node] = len(self._variables)
            self._variables.append(node)
        return self._add_decision(self._variable_indices[node], TRUE, FALSE)

    def to_node(self, predicate: Predicate) -> Node:
        if predicate not in self._nodes:
            variable, if_true, if_false = self._decisions[predicate]
            self._nodes[predicate] = self._program.apply_operation(
                "select", self._variables[variable], self.to_node(if_true), self.to_node(if_false)
            )
        return self._nodes[predicate]

    def intersect_paths(self, first: Predicate, second: Predicate) -> Predicate:
        return self._choose_predicate(first, second, FALSE)

    def subtract_paths(self, first: Predicate, second: Predicate) -> Predicate:
        return self._choose_predicate(second, FALSE, first)

    def unite_paths(self, *predicates: Predicate) -> Predicate:
        result = FALSE
        for predicate in predicates:
            result = self._choose_predicate(predicate, TRUE, result)
        return result

    def _choose_predicate(self, condition: Predicate, if_true: Predicate, if_false: Predicate) -> Predicate:
        """This is the inner loop of the front end."""
        if if_true == condition:
            if_true = TRUE
        if if_false == condition:
            if_false = FALSE
        if condition == TRUE or if_true == if_false:
            return if_true
        if condition == FALSE:
            return if_false
        if if_true == TRUE and if_false == FALSE:
            return condition
        if (result := self._results.get(operands := (condition, if_true, if_false))) is None:
            if len(self._results) > _MAX_CACHED_RESULTS:
                raise UnsupportedCodeError("the function has too many paths")
            first, second, third = self._decisions[condition], self._decisions[if_true], self._decisions[if_false]
            variable = max(first[0], second[0], third[0])
            first = first if first[0] == variable else (variable, condition, condition)
            second = second if second[0] == variable else (variable, if_true, if_true)
            third = third if third[0] == variable else (variable, if_false, if_false)
            high = self._choose_predicate(first[1], second[1], third[1])
            low = self._choose_predicate(first[2], second[2], third[2])
            result = self._results[operands] = self._add_decision(variable, high, low)
        return result

    def _add_decision(self, variable: int, if_true: Predicate, if_false: Predicate) -> Predicate:
        if if_true == if_false:
            return if_true
        if (decision := (variable, if_true, if_false)) not in self._decision_indices:
            self._decision_indices[decision] = len(self._decisions)
            self._decisions.append(decision)
        return self._decision_indices[decision]
