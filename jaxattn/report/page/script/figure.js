// One figure: its plot, its legend, its table of numbers, and saving it.
//
// A figure is {id, title, caption, isWide, table, plot}. `table()` gives rows, the first of them the
// headings. `plot(width)` gives {traces, layout, onClick}. A trace with a `key` is in the legend.
// `swatches` beside them name further colours. A figure that `isTimeless` is the same at every step.
// Without a plot, the table is shown in its place.

const colour = (index) => data.lines[index % data.lines.length];
// Plotly reads tags and entities in any label.
const literal = (text) => String(text).replace(/[&<>]/g, (mark) => `&#${mark.charCodeAt(0)};`);
const quiet = { hoverinfo: "skip" };
const CHARACTER = 6.6; // About this many pixels wide, in a plot.

// Break a label into lines of at most so many characters: after commas, then at spaces, then anywhere.
function wrapped(text, most) {
  const room = Math.max(6, Math.floor(most));
  const finer = (piece, cut) => (piece.trimEnd().length > room ? cut(piece) : [piece]);
  const pieces = text.split(/(?<=[,:] )/)
    .flatMap((piece) => finer(piece, (long) => long.split(/(?<= )/)))
    .flatMap((piece) => finer(piece, (long) => long.match(new RegExp(`.{1,${room}}`, "gsu"))));
  const lines = [""];
  for (const piece of pieces) {
    if (lines.at(-1) && (lines.at(-1) + piece).trimEnd().length > room) lines.push("");
    lines[lines.length - 1] += piece;
  }
  return lines.map((line) => line.trimEnd());
}

const asLines = (lines) => lines.map(literal).join("<br>");
const longest = (labels) => Math.max(1, ...labels.flat().map((line) => line.length));

// Right-to-left words would swap places with their neighbours. A model reads them in this order.
const RIGHT_TO_LEFT = /[\u0590-\u08ff\u200f\u202b\u202e\u2067\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]/u;
const inOrder = (text) => (RIGHT_TO_LEFT.test(text) ? text.split(/(\s+)/).map((word) => (word.trim() ? element("bdi", {}, word) : word)) : [text]);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function frameOf(id, parent) {
  if (byId(id)) return byId(id).parentElement;
  const button = (text, onclick) => element("button", { type: "button", onclick }, text);
  const table = button("Table", () => {
    table.ariaExpanded = String(table.ariaExpanded !== "true");
    fillTable(frame);
  });
  const tools = element("span", { className: "tools" },
    button("SVG", () => save(frame, "svg")), button("PNG", () => save(frame, "png")), table);
  const frame = element("figure", {},
    element("figcaption", {}, element("h3"), tools),
    element("div", { className: "legend" }),
    element("div", { id, className: "plot", onclick: (event) => clicked(frame, event) }),
    element("p", { className: "caption" }),
    element("div", { className: "numbers", tabIndex: 0, role: "region" }));
  table.ariaExpanded = "false";
  return parent.appendChild(frame);
}

// All are placed before any is drawn, since a figure's width depends on its neighbours.
function showFigures(placed, isHurried) {
  const frames = placed.map(([parent, figure], order) => {
    const frame = Object.assign(frameOf(figure.id, parent), { figure });
    frame.style.order = order;
    frame.classList.toggle("wide", Boolean(figure.isWide));
    return frame;
  });
  for (const frame of document.querySelectorAll("figure")) frame.hidden = !frames.includes(frame);
  const boxes = frames.map((frame) => frame.getBoundingClientRect());
  const isInSight = (box) => box.bottom > 0 && box.top < innerHeight;
  frames.forEach((frame, at) => (isInSight(boxes[at]) || !isHurried) && draw(frame, Math.floor(boxes[at].width)));
}

function draw(frame, width) {
  const { figure } = frame;
  const plot = frame.querySelector(".plot");
  frame.querySelector("h3").textContent = figure.title;
  frame.querySelector(".caption").textContent = figure.caption ?? "";
  plot.hidden = frame.querySelector(".tools").hidden = !figure.plot;
  const { traces = [], swatches = [], layout, onClick } = figure.plot?.(width) ?? {};
  Object.assign(frame, { traces, swatches, onClick });
  fillLegend(frame);
  fillTable(frame);
  if (!figure.plot) return;

  const axis = { zeroline: false, gridcolor: "#eee", automargin: true, fixedrange: true };
  for (const trace of traces) {
    trace.visible = !view.hidden.has(trace.key);
    trace.name = literal(trace.label ?? trace.key ?? "");
  }
  Plotly.react(plot, traces, {
    width,
    height: 300,
    margin: { l: 10, r: 14, t: 8, b: 10 },
    font: { family: "system-ui, sans-serif", size: 12 },
    hovermode: "closest",
    dragmode: false,
    showlegend: false,
    ...layout,
    xaxis: { ...axis, ...layout.xaxis },
    yaxis: { ...axis, ...layout.yaxis },
  }, { displayModeBar: false });
  plot.classList.toggle("clickable", Boolean(onClick));
}

const firstOfEachKey = (traces) => traces.filter((one, at) => one.key && traces.findIndex((other) => other.key === one.key) === at);

function fillLegend(frame) {
  const legend = frame.querySelector(".legend");
  const focused = [...legend.children].indexOf(document.activeElement);
  legend.replaceChildren(...firstOfEachKey(frame.traces).map((trace) => {
    const swatch = element("i", {}, trace.glyph ?? "");
    if (trace.glyph) swatch.style.color = trace.marker.color;
    else if (trace.fillcolor) swatch.style.cssText = `height: 12px; background: ${trace.fillcolor}`;
    else swatch.style.borderTop = `3px ${trace.line.dash ? "dotted" : "solid"} ${trace.line.color}`;
    const onclick = () => {
      view.hidden.delete(trace.key) || view.hidden.add(trace.key);
      choose({});
    };
    const ariaPressed = String(!view.hidden.has(trace.key));
    return element("button", { type: "button", onclick, ariaPressed }, swatch, trace.label ?? trace.key);
  }), ...frame.swatches.map(([name, color]) => element("span", {}, element("i", { style: `color: ${color}` }, "●"), name)));
  legend.children[focused]?.focus({ preventScroll: true });
}

function fillTable(frame) {
  const { figure } = frame;
  const holder = frame.querySelector(".numbers");
  holder.hidden = !figure.table || Boolean(figure.plot && !frame.querySelector('[aria-expanded="true"]'));
  if (holder.hidden) return holder.replaceChildren();
  const [headings, ...rows] = figure.table();
  const cell = (value, at) => element(at ? "td" : "th", at ? {} : { scope: "row" }, ...inOrder(String(value ?? "")));
  const body = element("tbody");
  for (const row of rows) body.append(element("tr", {}, ...row.map(cell)));
  holder.ariaLabel = figure.title;
  holder.replaceChildren(element("table", {},
    element("thead", {}, element("tr", {}, ...headings.map((one) => element("th", { scope: "col" }, one)))), body));
}

// Plotly's own clicks favour large markers, and miss labels. These give the place that was clicked.
function clicked(frame, event) {
  const plot = frame.querySelector(".plot");
  const [{ xaxis, yaxis }, box] = [plot._fullLayout, plot.getBoundingClientRect()];
  const [left, top] = [event.clientX - box.left - xaxis._offset, event.clientY - box.top - yaxis._offset];
  frame.onClick?.({
    x: xaxis.p2l(left),
    y: yaxis.p2l(top),
    across: (x) => Math.abs(xaxis.l2p(x) - left),
    down: (y) => Math.abs(yaxis.l2p(y) - top),
  });
}

// The saved picture holds its title, its step, its caption and the key to all its colours.
async function save(frame, format) {
  const { figure } = frame;
  const { layout } = frame.querySelector(".plot");
  const traces = [
    ...frame.traces.map((trace) => (trace.phase ? { ...trace, key: trace.phase, name: trace.phase } : trace)),
    ...frame.swatches.map(([name, color]) => ({ key: name, name, x: [null], y: [null], mode: "markers", marker: { color } })),
  ];
  const listed = firstOfEachKey(traces);
  const width = layout.width + (listed.length ? 50 + CHARACTER * longest(listed.map((one) => one.name)) : 0);
  const step = firstStep === lastStep || figure.isTimeless || figure.title.includes(" step ") ? "" : `step ${written(view.step)}`;
  const heading = wrapped([figure.title, frame.closest(".side")?.dataset.member, step].filter(Boolean).join(" · "), width / 8);
  const caption = wrapped((figure.caption ?? "").replace(/Click [^.]*\. ?/g, ""), width / CHARACTER);
  const top = 20 + 19 * heading.length + 16 * caption.length;
  const picture = {
    data: traces.map((trace) => ({ ...trace, showlegend: listed.includes(trace) })),
    layout: {
      ...layout,
      showlegend: listed.length > 0,
      legend: { traceorder: "normal" },
      title: { text: asLines(heading), font: { size: 14 }, y: 1, yanchor: "top", pad: { t: 20 }, subtitle: { text: asLines(caption), font: { size: 11 } } },
      margin: { ...layout.margin, t: top },
    },
  };
  const height = top + Math.max(layout.height, 60 + 20 * listed.length);
  const href = await Plotly.toImage(picture, { format, width, height, scale: format === "png" ? 2 : 1 });
  element("a", { href, download: `${figure.id}.${format}` }).click();
}

// As many labels as fit in so many pixels, each turned on its side if they do not fit flat.
function ticks(labels, pixels, mayTurn = true) {
  const flat = CHARACTER * Math.max(1, ...labels.map((label) => label.length)) + 8;
  const isTurned = mayTurn && flat * labels.length > pixels;
  const stride = Math.ceil(((isTurned ? 14 : flat) * labels.length) / pixels);
  const kept = range(labels.length).filter((at) => (labels.length - 1 - at) % stride === 0);
  return { tickmode: "array", tickvals: kept, ticktext: kept.map((at) => literal(labels[at])), tickangle: isTurned ? -90 : 0 };
}

const rowTicks = (labels, pixels) => ({ ...ticks(labels, Math.min(pixels, 14 * labels.length)), tickangle: 0 });
const message = (id, title, caption) => ({ id, title, caption });
