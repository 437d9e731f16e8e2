// A layered layout of the job graph. It uses no DOM.

/**
 * Return `{ columns, edges }`. A column holds boxes (`{ steps }`) and waypoints (`{}`). A box is a linear sequence of
 * steps, so every branch and side output is an edge. An edge passes each intermediate column at a waypoint of its own,
 * and so never runs behind a box.
 */
export function computeLayout(job) {
  const steps = job.chains.flatMap((chain) => chain.steps);
  const inputsBySource = Map.groupBy(steps.flatMap((step) => step.inputs), (input) => input.source);
  const [columns, edges, boxByStep] = [[], [], new Map()];
  const addNode = (node) => {
    (columns[node.depth] ??= []).push(node);
    return node;
  };
  for (const chain of job.chains) {
    for (const step of chain.steps) {
      const [input] = step.inputs;
      if (step !== chain.steps[0] && !input.port && inputsBySource.get(input.source).length === 1) {
        boxByStep.get(input.source).steps.push(step);
        boxByStep.set(step.name, boxByStep.get(input.source));
        continue;
      }
      const depth = Math.max(-1, ...step.inputs.map(({ source }) => boxByStep.get(source).depth)) + 1;
      const box = addNode({ steps: [step], depth, predecessors: [] });
      boxByStep.set(step.name, box);
      for (const input of step.inputs) {
        const path = [boxByStep.get(input.source)];
        while (path.at(-1).depth + 1 < depth) path.push(addNode({ depth: path.at(-1).depth + 1, predecessors: [path.at(-1)] }));
        box.predecessors.push(path.at(-1));
        edges.push({ ...input, target: step.name, nodes: [...path, box] });
      }
    }
  }
  sortColumns(columns);
  return { columns, edges };
}

/** Reduce edge crossings: order each column by the mean position of its nodes' predecessors. */
function sortColumns(columns) {
  const getMeanIndex = ({ predecessors }) => predecessors.reduce((sum, { index }) => sum + index, 0) / (predecessors.length || 1);
  for (const column of columns) {
    column.sort((a, b) => getMeanIndex(a) - getMeanIndex(b));
    column.forEach((node, index) => (node.index = index));
  }
}
