"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const range = (count) => [...Array(count).keys()];
const colour = (index) => data.lines[index % data.lines.length];
// Plotly reads tags and entities in any label.
const literal = (text) => text.replace(/[&<>]/g, (mark) => `&#${mark.charCodeAt(0)};`);
const lastAtMost = (steps, step) => Math.max(0, steps.findLastIndex((one) => one <= step));

const withCurves = data.members.filter((one) => one.steps?.length);
const opening = withCurves.find((one) => one.transition != null) ?? withCurves[0] ?? data.members[0];
const lastStep = Math.max(1, ...data.members.map((one) => one.last ?? one.steps?.at(-1) ?? 0));
const firstStep = Math.min(lastStep - 1, ...withCurves.map((one) => one.steps[0]));
// `step` is the member's last at or before `wanted`, which outlasts a visit to a shorter member.
const state = { member: opening, wanted: lastStep, step: lastStep, head: 0 };

// ---- What the figures share

function draw(id, traces, layout, onClick) {
  const plot = byId(id);
  if (plot.classList.contains("empty")) plot.replaceChildren();
  plot.classList.remove("empty");
  const axis = { zeroline: false, gridcolor: "#eee", automargin: true, fixedrange: true };
  Plotly.react(plot, traces, {
    height: 320,
    margin: { l: 10, r: 10, t: 10, b: 10 },
    font: { family: "system-ui, sans-serif", size: 12 },
    legend: { orientation: "h", x: 0, y: 1.01, yanchor: "bottom", traceorder: "normal" },
    hovermode: "closest",
    ...layout,
    xaxis: { ...axis, ...layout.xaxis },
    yaxis: { ...axis, ...layout.yaxis },
  }, { displayModeBar: false, responsive: true });
  plot.removeAllListeners("plotly_click");
  if (onClick) plot.on("plotly_click", (event) => onClick(event.points[0]));
}

function explain(id, reason) {
  Plotly.purge(byId(id));
  byId(id).className = "empty";
  byId(id).textContent = reason;
}

// A logarithmic axis draws step 0 where step 1 is.
const placed = (step) => (step != null && byId("log").checked ? Math.max(step, 1) : step);

function stepAxis() {
  const ends = [firstStep, lastStep].map(placed);
  const title = { text: "step" };
  if (!byId("log").checked) return { title, type: "linear", range: ends };
  return { title, type: "log", range: ends.map(Math.log10), dtick: lastStep > 50 * ends[0] ? 1 : null };
}

function sparseTicks(labels, most) {
  const kept = range(labels.length).filter((at) => at % Math.ceil(labels.length / most) === 0);
  return { tickmode: "array", tickvals: kept, ticktext: kept.map((at) => literal(labels[at])) };
}

const isBaseline = (name) => /( model|^uniform|^shuffled|^the whole input)$/.test(name);
const quiet = { showlegend: false, hoverinfo: "skip" };
const cursor = (y) => ({
  ...quiet, x: y.map(() => placed(state.step)), y, mode: "lines", line: { color: "black", width: 1.5 },
});

// One trace of rectangles, each given as [start, end, bottom, top].
const bands = (phase, boxes) => ({
  name: phase, mode: "none", fill: "toself", fillcolor: data.phases[phase], hoverinfo: "skip",
  x: boxes.flatMap(([start, end]) => [start, end, end, start, start, null].map(placed)),
  y: boxes.flatMap(([, , bottom, top]) => [bottom, bottom, top, top, bottom, null]),
});

const phaseBands = (rows) => Object.keys(data.phases)
  .map((phase) => bands(phase, rows.flatMap(([member, bottom, top]) => member.phases
    .filter(([name]) => name === phase).map(([, start, end]) => [start, end, bottom, top]))))
  .filter((trace) => trace.x.length);

// Bars just above `top` for the member's steering, penalties and stages.
const acts = (member, top) => (member.acts ?? []).map(([name, start, end], at) => ({
  name: literal(name), x: [start, end].map(placed), y: [0, 0].fill(top * (1.03 + 0.03 * at)),
  mode: "lines", line: { color: colour(data.lines.length - 1 + at), width: 6 }, hoverinfo: "x+name",
}));
const roomForActs = (member, top) => top * (member.acts?.length ? 1.03 + 0.03 * member.acts.length : 1);

function headNames(member) {
  const [layers, heads] = member.detail?.headAxes ?? member.headAxes ?? [[], []];
  return layers.flatMap((layer) => heads.map((head) => `L${layer}H${head}`));
}

// ---- All members

function drawTimeline() {
  const members = data.members;
  const chosen = members.indexOf(state.member);
  const half = members.length > 60 ? 0.5 : 0.4;
  const marks = (name, key, symbol) => ({
    name, mode: "markers", hoverinfo: "skip", cliponaxis: false,
    x: members.map((one) => placed(one[key])), y: range(members.length),
    marker: { symbol, color: "black", size: members.length > 60 ? 3 : 8 },
  });
  const described = (one) => [literal(one.label),
    ...one.phases.map(([name, start, end]) => `${name}: steps ${start} to ${end - 1}`)].join("<br>");
  draw("timeline", [
    ...phaseBands(members.map((one, row) => [one, row - half, row + half])),
    ...[marks("turns systematic", "transition", "circle"), marks("diverged", "diverged", "x")]
      .filter((trace) => trace.x.some((step) => step != null)),
    {
      ...bands("chance", [[firstStep, lastStep, chosen - half, chosen + half]]),
      ...quiet, mode: "lines", fill: "none", line: { color: colour(0), width: 2 }, cliponaxis: false,
    },
    cursor([-0.5, members.length - 0.5]),
    {
      mode: "markers", opacity: 0, showlegend: false, hoverinfo: "text",
      x: members.map(() => placed(firstStep)), y: range(members.length), text: members.map(described),
    },
  ], {
    height: Math.min(520, Math.max(240, 100 + 26 * members.length)),
    hovermode: "y",
    hoverdistance: -1,
    xaxis: stepAxis(),
    yaxis: {
      ...sparseTicks(members.map((one) => one.label), 24),
      range: [members.length - 0.4, -0.6], showgrid: false, ticklabelstandoff: 6,
    },
  }, (point) => choose({ member: members[point.y] }));
}

function drawTransitions() {
  const { axis, labels, members, medians } = data.conditions;
  const points = members.flatMap((seeds, place) => seeds.map((id, at) => ({
    id, member: data.members[id], x: place + (0.5 * (at + 0.5)) / seeds.length - 0.25,
  })));
  const marks = (name, stepOf, symbol, color) => ({
    name, mode: "markers", cliponaxis: false, hoverinfo: "text",
    x: points.map((one) => one.x), y: points.map((one) => stepOf(one.member)),
    customdata: points.map((one) => one.id),
    text: points.map((one) => `${literal(one.member.label)}<br>${name}: ${stepOf(one.member)}`),
    marker: { symbol, color, size: points.length > 60 ? 5 : 9 },
  });
  const censored = (one) => (one.transition == null && one.diverged == null ? one.last : null);
  draw("transitions", [
    marks("turns systematic", (one) => one.transition, "circle", colour(0)),
    marks("heuristic phase ends", (one) => one.heuristicEnd, "square", colour(1)),
    marks("not by then", censored, "triangle-up-open", colour(0)),
    marks("diverged", (one) => one.diverged, "x", "black"),
    {
      name: "median of seeds", mode: "markers", y: medians, hoverinfo: "y",
      marker: { symbol: "line-ew-open", color: "black", size: 16, line: { width: 2 } },
    },
  ].filter((trace) => trace.y.some((step) => step != null)), {
    height: Math.min(520, Math.max(240, 100 + 26 * data.members.length)),
    showlegend: true,
    xaxis: { ...sparseTicks(labels, 20), title: { text: literal(axis) }, range: [-0.5, labels.length - 0.5] },
    yaxis: { title: { text: "step" }, rangemode: "tozero" },
  }, (point) => point.customdata != null && choose({ member: data.members[point.customdata] }));
}

// ---- One member

function drawBehaviour(member, row) {
  const percent = (share) => (share == null ? "none" : `${(100 * share).toFixed(1)}%`);
  // The last few curves are the levels of difficulty, from the easiest.
  const firstLevel = member.curves.length - (member.levels ?? 0);
  const line = (index) => (index < firstLevel
    ? { color: index ? colour(index - 1) : "black", dash: index > 1 ? "dash" : "solid" }
    : { color: `hsl(265 45% ${75 - (55 * (index - firstLevel + 1)) / member.levels}%)`, width: 1 });
  const curves = member.curves.map(([name, values], index) => ({
    name: `${literal(name)}: ${percent(values[row])}`, x: member.steps.map(placed), y: values,
    mode: values.length > 12 ? "lines" : "lines+markers", hoverinfo: "x+y",
    line: line(index),
  }));
  const behind = phaseBands([[member, 0, 1.02]]).map((trace) => ({ ...trace, ...quiet }));
  draw("behaviour", [...behind, ...curves, ...acts(member, 1.02), cursor([0, 1.02])], {
    height: 360, showlegend: true, xaxis: stepAxis(), yaxis: { range: [0, roomForActs(member, 1.02)] },
  }, (point) => choose({ wanted: member.steps[point.pointIndex] }));
}

// A single checkpoint has no curves.
function drawBars(id, lines) {
  const values = lines.map(([, [value]]) => value);
  draw(id, [{
    type: "bar", orientation: "h", x: values, y: lines.map(([name]) => literal(name)), text: values,
    marker: { color: lines.map(([name]) => (isBaseline(name) ? "#ccc" : colour(0))) },
  }], { height: 50 + 26 * lines.length, yaxis: { type: "category", autorange: "reversed" } });
}

// The loss, and whatever other probes recorded: a panel for each.
function drawResults(member, row) {
  const results = member.results ?? [];
  const panels = byId("results");
  for (const at of range(results.length).slice(panels.children.length)) {
    panels.insertAdjacentHTML("beforeend", `<section><h2></h2><div id="result-${at}"></div></section>`);
  }
  [...panels.children].forEach((panel, at) => (panel.hidden = at >= results.length));
  results.forEach(([title, lines], at) => {
    panels.children[at].firstChild.textContent = title.replaceAll("_", " ");
    if (member.steps.length === 1) return drawBars(`result-${at}`, lines);
    const values = lines.flatMap(([, line]) => line).filter((value) => value != null);
    const [low, high] = [Math.min(0, ...values), 1.04 * (Math.max(0, ...values) || 1)];
    const curves = lines.map(([name, line], index) => ({
      name: `${literal(name)}: ${line[row] ?? "none"}`, x: member.steps.map(placed), y: line,
      mode: line.length > 12 ? "lines" : "lines+markers", hoverinfo: "x+y+name",
      line: { color: colour(index), dash: isBaseline(name) ? "dash" : "solid" },
    }));
    const behind = phaseBands([[member, low, high]]).map((trace) => ({ ...trace, ...quiet }));
    const bars = acts(member, high).map((trace) => ({ ...trace, showlegend: false }));
    draw(`result-${at}`, [...behind, ...curves, ...bars, cursor([low, high])], {
      height: 280, showlegend: true, xaxis: stepAxis(), yaxis: { range: [low, roomForActs(member, high)] },
    }, (point) => choose({ wanted: member.steps[point.pointIndex] }));
  });
}

// Results by layer and head, at the chosen step.
function drawHeadMaps(member, row) {
  const panels = byId("maps");
  (member.maps ?? []).forEach(([title, [layers, heads], values], at) => {
    if (!panels.children[at]) panels.insertAdjacentHTML("beforeend", `<section><h2></h2><div id="map-${at}"></div></section>`);
    panels.children[at].firstChild.textContent = `${title.replaceAll("_", " ")}, by head`;
    const reach = values.flat().reduce((most, value) => Math.max(most, Math.abs(value)), 1e-9);
    const isSigned = values.flat().some((value) => value < 0);
    draw(`map-${at}`, [{
      type: "heatmap", x: heads, y: layers, colorbar: { thickness: 10 }, colorscale: isSigned ? "RdBu" : "Cividis",
      z: layers.map((_, layer) => values[row].slice(layer * heads.length, (layer + 1) * heads.length)),
      zmin: isSigned ? -reach : 0, zmax: reach, hovertemplate: "L%{y}H%{x}: %{z}<extra></extra>",
    }], {
      height: 280,
      xaxis: { title: { text: "head" }, showgrid: false, dtick: Math.ceil(heads.length / 16) },
      yaxis: { title: { text: "layer" }, showgrid: false, dtick: Math.ceil(layers.length / 12) },
    });
  });
}

function drawPlane(member, row) {
  if (!member.headAxes) return explain("plane", "This member has no recorded head scores.");
  const [layers, heads] = member.headAxes;
  const names = headNames(member);
  const isFew = names.length <= 12;
  const isDeep = Math.max(...layers) >= 6;
  const path = (score) => member[score].slice(0, row + 1).map((all) => all[state.head]);
  const sides = ["top center", "bottom center", "middle left", "top right", "middle right", "bottom left"];
  const clearance = member.clearance?.[row] ?? [];
  const isClear = (at) => Math.abs(clearance[at] ?? 0) >= data.clear;
  const clear = names.map((name, at) => [name, at]).filter(([, at]) => isClear(at))
    .map(([name, at]) => `${name} as ${clearance[at] > 0 ? "positional" : "symbolic"}`);
  byId("clear").textContent = !clearance.some((one) => one != null) ? "No shuffled control was recorded."
    : "Crosses are the heads with their query and key weights shuffled. Diamonds stand clear of that: " +
      `${clear.length > 12 ? `${clear.length} of ${names.length}` : clear.join(", ") || "none"}.`;
  const controls = member.positional_shuffled ? [{
    ...quiet, x: member.positional_shuffled[row], y: member.symbolic_shuffled[row], mode: "markers",
    cliponaxis: false, marker: { symbol: "x-thin", size: 7, line: { color: "#8c8c8c", width: 1.2 } },
  }] : [];
  const unit = { range: [-0.04, 1.08] };
  draw("plane", [
    { ...quiet, x: path("positional"), y: path("symbolic"), mode: "lines", line: { color: "#999", width: 1 } },
    {
      x: member.positional[row], y: member.symbolic[row], text: names, showlegend: false,
      mode: isFew ? "markers+text" : "markers", textposition: names.map((_, at) => sides[at % 6]),
      cliponaxis: false, hoverinfo: "x+y+text",
      marker: {
        size: range(names.length).map((at) => (at === state.head ? 16 : isFew ? 11 : 7)),
        symbol: range(names.length).map((at) => (isClear(at) ? "diamond" : "circle")),
        color: layers.flatMap((layer) => heads.map(() => (isDeep ? layer : colour(layer)))),
        line: { color: "black", width: range(names.length).map((at) => (at === state.head ? 2 : 0)) },
        ...(isDeep && { colorscale: "Viridis", colorbar: { title: { text: "layer" }, thickness: 10 } }),
      },
    },
    ...controls,
  ], {
    height: 360,
    xaxis: { ...unit, title: { text: "positional" } },
    yaxis: { ...unit, title: { text: "symbolic" } },
  }, (point) => choose({ head: point.pointIndex }));
}

function drawMap(id, rows, rowNames, tokens, onClick) {
  const isShare = rows.flat().every((value) => value >= 0 && value <= 1);
  draw(id, [{
    type: "heatmap", z: rows, colorscale: "Cividis", colorbar: { thickness: 10 }, hoverinfo: "text+z",
    text: rowNames.map((name) => tokens.map((token) => `${literal(name)} to ${literal(token)}`)),
    zauto: !isShare, zmin: 0, zmax: 1,
  }], {
    xaxis: { ...sparseTicks(tokens, 36), showgrid: false },
    yaxis: { ...sparseTicks(rowNames, 18), autorange: "reversed", showgrid: false },
  }, onClick);
}

function drawFrequencies({ planes }, frame) {
  if (!planes.angles) return explain("frequencies", "This model has no scores by frequency.");
  const of = (score) => planes[score][frame][state.head];
  const line = (name, index, symbol) => ({
    name, y: of(name), mode: "lines+markers", line: { color: colour(index) }, marker: { symbol, size: 7 },
  });
  draw("frequencies", [
    { name: "share of the logit", type: "bar", y: of("share"), marker: { color: "#ccc" } },
    line("positional", 0, "circle"),
    line("symbolic", 1, "square"),
  ], {
    xaxis: { ...sparseTicks(planes.angles, 10), title: { text: "the plane's radians per token" } },
    yaxis: { range: [0, 1.04] },
  });
}

function drawDetail(member) {
  const detail = member.detail;
  byId("example").hidden = !detail;
  byId("pattern").parentElement.hidden = !(detail?.attention[0][0].length > 1);
  if (!detail) {
    byId("basis").textContent = "";
    return ["attention", "frequencies"].forEach((id) => explain(id, "Not replayed for this member."));
  }
  const frame = lastAtMost(detail.steps, state.step);
  const isNearby = detail.steps[frame] !== state.step;
  const when = `This and the figures below are of step ${detail.steps[frame]}${isNearby ? ", the last replayed" : ""}.`;
  document.querySelector(".frame").textContent = (member.steps?.length === 1 ? "" : when) +
    (detail.firstKey ? ` The first ${detail.firstKey} tokens are not drawn.` : "");
  byId("text").textContent = detail.text;
  byId("answer").textContent = detail.answers[frame];
  byId("basis").textContent = `Over ${detail.basis}.`;

  const attention = detail.attention[frame];
  const lastRows = attention.map((rows) => rows.at(-1));
  drawMap("attention", lastRows, headNames(member), detail.tokens, (point) => choose({ head: point.y }));
  if (attention[0].length > 1) drawMap("pattern", attention[state.head], detail.tokens, detail.tokens);
  drawFrequencies(detail, frame);
}

// ---- The controls

const fill = (id, labels) => byId(id).replaceChildren(...labels.map((label) => new Option(label)));

function choose(change) {
  Object.assign(state, change);
  const member = state.member;
  const steps = member.steps ?? [];
  const row = lastAtMost(steps, state.wanted);
  const names = headNames(member);
  state.step = steps[row] ?? state.wanted;
  state.head = state.head < names.length ? state.head : 0;

  if (change.member) fill("head", names);
  byId("member").selectedIndex = data.members.indexOf(member);
  byId("head").selectedIndex = state.head;
  Object.assign(byId("step"), { max: Math.max(steps.length - 1, 0), value: row, disabled: steps.length < 2 });
  byId("at").textContent = steps[row] ?? "";
  byId("step").setAttribute("aria-valuetext", byId("at").textContent);
  byId("outcome").textContent = member.outcome;
  for (const span of document.querySelectorAll("span.head")) span.textContent = names[state.head] ?? "a head";

  byId("clear").textContent = "";
  if (data.conditions) drawTimeline();
  if (steps.length) {
    drawBehaviour(member, row);
    drawPlane(member, row);
  } else {
    ["behaviour", "plane"].forEach((id) => explain(id, "The page has no curves for this member."));
  }
  drawResults(member, row);
  drawHeadMaps(member, row);
  drawDetail(member);
}

fill("member", data.members.map((one) => one.label));
byId("log").checked = firstStep === 0 && lastStep > 100;
byId("member").oninput = (event) => choose({ member: data.members[event.target.selectedIndex] });
byId("step").oninput = (event) => choose({ wanted: state.member.steps[event.target.value] });
byId("head").oninput = (event) => choose({ head: event.target.selectedIndex });
byId("log").oninput = () => choose({});
if (data.conditions) drawTransitions();
choose({ member: opening });
