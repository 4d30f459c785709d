// The circuit at the chosen step, as a graph from the embedding up to the readout.

const PARTS = { query: [1, 0.2], key: [2, -0.2], value: [0, 0], input: [7, 0] }; // A colour, and a bend.

// A row for each layer's heads, and one for its MLP.
function placeNodes(nodes) {
  const rows = [...Map.groupBy(nodes, (node) => node.replace(/H\d+$/, "")).values()];
  return Object.fromEntries(rows.flatMap((row, y) => row.map((node, at) => [node, { x: (at + 0.5) / row.length, y }])));
}

function circuitPlot({ nodes }, edges) {
  const used = new Set(edges.flatMap(([source, target]) => [source, target.split(".")[0]]));
  const places = placeNodes(nodes.length > 40 ? nodes.filter((node) => used.has(node)) : nodes);
  const top = Math.max(0, ...Object.values(places).map(({ y }) => y));
  const reach = Math.max(1e-9, ...edges.map(([, , effect]) => Math.abs(effect)));
  const traces = edges.map(([source, target, effect]) => {
    const [node, part = "input"] = target.split(".");
    const [from, to, [index, bend]] = [places[source], places[node], PARTS[part]];
    const around = Math.abs(from.x - to.x) < 0.01 && to.y - from.y > 1 ? 0.16 * (to.y - from.y) * (from.x < 0.5 ? -1 : 1) : 0;
    const shares = range(13).map((at) => at / 12);
    return {
      key: `into a${part === "input" ? "n MLP or the readout" : ` ${part}`}`, mode: "lines",
      x: shares.map((share) => from.x + share * (to.x - from.x) + (bend + around) * share * (1 - share)),
      y: shares.map((share) => from.y + share * (to.y - from.y)),
      line: { color: colour(index), width: 0.6 + (6 * Math.abs(effect)) / reach, dash: effect < 0 ? "dash" : undefined },
      text: `${source} → ${target}: ${effect}`, hoverinfo: "text",
    };
  });
  const annotations = Object.entries(places).map(([text, place]) => {
    const color = used.has(text) ? "black" : "#aaa";
    return { ...place, text, showarrow: false, bgcolor: "white", bordercolor: color, borderpad: 3, font: { color } };
  });
  const layout = { height: within(80 * (top + 1), 240, 900), annotations, xaxis: { visible: false, range: [0, 1] }, yaxis: { visible: false, range: [-0.3, top + 0.3] } };
  return { traces, layout };
}

function circuitFigures(member) {
  const { circuit } = member;
  if (!circuit) return [];
  const frame = lastAtMost(circuit.steps, view.step);
  const edges = circuit.edges[frame];
  return [{
    id: "circuit", title: `The circuit at step ${written(circuit.steps[frame])}`, caption: ofStep(circuit.steps[frame]) + circuit.verdicts[frame],
    plot: () => circuitPlot(circuit, edges), table: () => [["source", "target", "effect"], ...edges],
  }];
}
