// The figures behind an explanation: a bar for each head, arm or kind of example.

function evidencePlot({ bars, axis, lines = [], hasIntervals }, width) {
  const labels = bars.map(([label]) => wrapped(label, (0.5 * width) / CHARACTER));
  const rowHeight = 10 + 15 * Math.max(...labels.map((label) => label.length));
  const reach = (side) => bars.map((bar) => (bar[1] == null || bar[side] == null ? 0 : Math.abs(bar[side] - bar[1])));
  const upright = (x) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { width: 1, dash: x ? "dot" : undefined } });
  return {
    traces: [{
      type: "bar", orientation: "h", x: bars.map(([, value]) => value), y: range(bars.length), hoverinfo: "x",
      marker: { color: bars.map((bar) => (bar[4] ? colour(0) : "#bbb")) },
      error_x: { visible: Boolean(hasIntervals), arrayminus: reach(2), array: reach(3), color: "black", thickness: 1 },
    }],
    layout: {
      height: 60 + rowHeight * bars.length, shapes: [0, ...lines].map(upright), xaxis: { title: { text: axis, standoff: 4 } },
      yaxis: { tickvals: range(bars.length), ticktext: labels.map(asLines), range: [bars.length - 0.5, -0.5], showgrid: false, ticklabelstandoff: 6 },
    },
  };
}

function evidenceFigures(member) {
  const ofRun = data.arms[member.run];
  return [...(ofRun ? [ofRun] : []), ...(member.evidence ?? [])].map((figure) => ({
    id: figure.id, title: figure.title, caption: figure.caption, isTimeless: true,
    plot: (width) => evidencePlot(figure, width),
    table: () => [["of", figure.axis, ...(figure.hasIntervals ? ["from", "to"] : [])],
      ...figure.bars.map(([label, value, low, high]) => [label, value, ...(figure.hasIntervals ? [low ?? "open", high ?? "open"] : [])])],
  }));
}
