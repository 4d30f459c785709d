// Every head's scores: against the step, and at the chosen step.

const SCORES = [["positional", 0], ["symbolic", 1]];
const MOST_PANELS = 64;
const signed = { colorscale: [[0, colour(1)], [0.5, "#f7f7f7"], [1, colour(0)]], zmid: 0 };
const scoreNames = (member) => ["positional", "symbolic", "positional_shuffled", "symbolic_shuffled", "clearance"].filter((name) => member[name]);

function clearAs(member, row, head) {
  if (member.clear) { // A run's own verdict, which is steady from step to step.
    const [name, step] = [headNames(member)[head], member.steps[row]];
    return member.clear.find(([one, , start, end]) => one === name && start <= step && step < end)?.[1] ?? "";
  }
  const clearance = member.clearance?.[row][head] ?? 0;
  return Math.abs(clearance) < data.clear ? "" : clearance > 0 ? "positional" : "symbolic";
}

// How much more positional than symbolic a head is, beyond what its shuffled control is.
function lean(member, row, head) {
  const of = (name) => member[name]?.[row][head];
  if (of("positional") == null) return null;
  return Number((of("positional") - of("symbolic") - (of("positional_shuffled") ?? 0) + (of("symbolic_shuffled") ?? 0)).toFixed(3));
}

const leanTitle = (member) => `Positional minus symbolic${member.positional_shuffled ? ", beyond the shuffled head's" : ""}`;
const scoreTable = (member, rows, heads) => [["step", "head", ...scoreNames(member).map((name) => name.replace("_", ", "))],
  ...rows.flatMap((row) => heads.map((head) => [member.steps[row], headNames(member)[head], ...scoreNames(member).map((name) => member[name][row][head])]))];

// A small panel for each of `heads`. They share one pair of axes, which Plotly draws much faster.
function panelsPlot(member, heads, width) {
  const [names, perLayer, row] = [headNames(member), member.headAxes[1].length, rowOf(member)];
  const fitting = Math.max(2, Math.floor((width - 40) / (heads.length > 16 ? 140 : 170)));
  const even = range(Math.min(fitting, heads.length)).map((at) => at + 1).findLast((count) => heads.length % count === 0 && (count % perLayer === 0 || perLayer % count === 0));
  const columns = even > 1 ? even : Math.min(fitting, heads.length); // Rows follow the layers if they can.
  const rows = Math.ceil(heads.length / columns);
  const [rowHeight, tall, wide] = [heads.length > 16 ? 95 : rows > 2 ? 140 : 200, 1.28, 0.93];
  const panels = heads.map((head, at) => ({
    head, bottom: (rows - 1 - Math.floor(at / columns)) * tall, place: (step) => (at % columns) + wide * along(step),
  }));
  const box = ({ place, bottom }) => [place(firstStep), place(lastStep), bottom, bottom + 1];
  const least = leastScore();
  const rise = (score) => (score - least) / (1 - least);
  const curve = (name, key, line) => ({
    key, line, mode: member.steps.length > 12 ? "lines" : "lines+markers", marker: { size: 4 },
    x: panels.flatMap(({ place }) => [...member.steps.map(place), null]),
    y: panels.flatMap(({ head, bottom }) => [...member[name].map((all) => (all[head] == null ? null : bottom + rise(all[head]))), null]),
    text: panels.flatMap(({ head }) => [...member.steps.map((step, at) => `${names[head]}, step ${written(step)}<br>${key}: ${member[name][at][head]}`), ""]),
    hoverinfo: "text",
  });
  const titles = panels.map(({ head, place, bottom }) => ({
    x: place(firstStep), y: bottom + 1.02, xanchor: "left", yanchor: "bottom", showarrow: false, borderpad: 0,
    text: `<b>${names[head]}</b>${clearAs(member, row, head) && ` ◆ ${clearAs(member, row, head)}`}`,
  }));
  const steps = stepTicks((wide * (width - 50)) / columns).filter((step) => along(step) < 0.93 || columns === 1);
  const levels = rowHeight > 100 ? [least, (least + 1) / 2, 1] : [least, 1];
  return {
    traces: [
      ...phaseBands(panels.map(({ bottom, place }) => [member, bottom, bottom + 1, place])),
      { ...rectangles(panels.map(box)), mode: "lines", line: { color: "#ccc", width: 1 } },
      { ...rectangles(panels.filter(({ head }) => head === headOf(member)).map(box)), mode: "lines", line: { color: "black", width: 2 } },
      ...SCORES.map(([name, index]) => curve(name, name, { color: colour(index), width: 2 })),
      ...SCORES.filter(([name]) => member[`${name}_shuffled`])
        .map(([name, index]) => curve(`${name}_shuffled`, `${name}, shuffled`, { color: colour(index), width: 1.2, dash: "dot" })),
      {
        ...quiet, mode: "lines", line: { color: "black", width: 1 },
        x: panels.flatMap(({ place }) => [place(view.step), place(view.step), null]),
        y: panels.flatMap(({ bottom }) => [bottom, bottom + 1, null]),
      },
    ],
    layout: {
      height: 50 + rows * rowHeight, annotations: titles,
      xaxis: {
        title: { text: "step", standoff: 4 }, range: [-0.02, columns - 1 + wide + 0.02], showgrid: false, tickangle: 0,
        tickvals: panels.slice(0, columns).flatMap(({ place }) => steps.map(place)), ticktext: range(columns).flatMap(() => steps.map(brief)),
      },
      yaxis: {
        range: [-0.04, rows * tall - 0.04], showgrid: false,
        tickvals: range(rows).flatMap((at) => levels.map((level) => at * tall + rise(level))), ticktext: range(rows).flatMap(() => levels),
      },
    },
    onClick: (click) => {
      const at = (rows - 1 - within(Math.floor(click.y / tall), 0, rows - 1)) * columns + within(Math.floor(click.x + 0.03), 0, columns - 1);
      choose({ head: names[panels[Math.min(at, panels.length - 1)].head] });
    },
  };
}

function courseFigures(member) {
  if (member.steps.length < 2) return [];
  const [names, rows] = [headNames(member), range(member.steps.length)];
  const heads = names.length <= MOST_PANELS ? range(names.length) : [headOf(member)];
  const panels = {
    id: "scores", title: heads.length === names.length ? "Each head's scores against the step" : `${names[heads[0]]} against the step`,
    isWide: true, caption: "Click a panel to choose its head. ◆ marks a head that stands clear of its shuffled control at the chosen step.",
    plot: (width) => panelsPlot(member, heads, width), table: () => scoreTable(member, rows, heads),
  };
  if (heads.length === names.length) return [panels];
  const all = {
    id: "leans", title: `${leanTitle(member)}: every head against the step`, isWide: true,
    caption: "Blue is more positional, and orange more symbolic. Click to choose a head and a step.",
    table: () => [["head", ...member.steps], ...names.map((name, head) => [name, ...rows.map((row) => lean(member, row, head))])],
    plot: (width) => ({
      traces: [{
        type: "heatmap", ...signed, colorbar: { thickness: 10 }, z: names.map((_, head) => rows.map((row) => lean(member, row, head))),
        text: names.map((name) => rows.map(() => name)), hoverinfo: "text+z",
      }],
      layout: {
        height: 520, xaxis: { ...ticks(member.steps.map(brief), width - 120), title: { text: "step" }, showgrid: false },
        yaxis: { ...rowTicks(names, 400), autorange: "reversed", showgrid: false },
      },
      onClick: (click) => choose({
        head: names[within(Math.round(click.y), 0, names.length - 1)], step: member.steps[within(Math.round(click.x), 0, rows.length - 1)],
      }),
    }),
  };
  return [all, panels];
}

// Any result by layer and head, at the chosen step.
function headMap(id, title, [layers, heads], values, colours) {
  const z = layers.map((_, layer) => values.slice(layer * heads.length, (layer + 1) * heads.length));
  const text = layers.map((layer) => heads.map((head) => `L${layer}H${head}`));
  const height = within(60 + 34 * layers.length, 170, 60 + Math.max(420, 15 * layers.length));
  const plot = (width) => ({
    traces: [{ type: "heatmap", z, text, ...colours, colorbar: { thickness: 10 }, xgap: 1, ygap: 1, hoverinfo: "text+z" }],
    layout: {
      height, xaxis: { ...ticks(heads.map(String), width - 110, false), title: { text: "head", standoff: 4 }, showgrid: false },
      yaxis: { ...rowTicks(layers.map(String), height - 50), title: { text: "layer" }, showgrid: false },
    },
    onClick: (click) => choose({ head: text[within(Math.round(click.y), 0, layers.length - 1)][within(Math.round(click.x), 0, heads.length - 1)] }),
  });
  return { id, title, plot, table: () => [["layer", ...heads.map((head) => `head ${head}`)], ...z.map((row, at) => [layers[at], ...row])] };
}

const mapFigures = (member) => (member.maps ?? []).map(([name, axes, values], at) => {
  const reach = values.flat().reduce((most, value) => Math.max(most, Math.abs(value)), 1e-9);
  const colours = values.flat().some((value) => value < 0) ? { ...signed, zmin: -reach } : { colorscale: "Cividis", zmin: 0 };
  return headMap(`map-${at}`, `${name.replaceAll("_", " ")}, by head`, axes, values[rowOf(member)], { ...colours, zmax: reach });
});

function headFigures(member) {
  if (!member.steps?.length) return [];
  if (!member.headAxes) return [message("scores", "Scores", "This member has no recorded head scores.")];
  const leans = range(headNames(member).length).map((head) => lean(member, rowOf(member), head));
  const reach = Math.max(0.25, ...leans.map(Math.abs));
  const map = headMap("lean", leanTitle(member), member.headAxes, leans, { ...signed, zmin: -reach, zmax: reach });
  map.caption = "Blue is more positional, and orange more symbolic. Click a cell to choose its head.";
  return [...courseFigures(member), ...(member.steps.length < 2 || leans.length > 16 ? [map] : []), planeFigure(member), ...frequencyFigures(member)];
}
