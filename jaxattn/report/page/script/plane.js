// The heads at the chosen step, as dots in the plane of their two scores.

const MOST_LABELS = 32;

// Gives each dot's label the nearest free place. All are in pixels, and a label may find none.
function placeLabels(dots, labelled, width, height) {
  const taken = dots.map(({ x, y }) => ({ x, y, across: 6, down: 6 }));
  const isFree = (box) => box.x > box.across && box.x < width - box.across && box.y > box.down && box.y < height - box.down
    && taken.every((other) => Math.abs(box.x - other.x) >= box.across + other.across || Math.abs(box.y - other.y) >= box.down + other.down);
  return labelled.flatMap((dot) => {
    const size = { across: (CHARACTER * dot.name.length) / 2 + 4, down: 8 };
    for (let radius = 16; radius < 220; radius += 9) {
      for (const turn of range(16)) {
        const angle = (turn * Math.PI) / 8;
        const box = { ...size, x: dot.x + (radius + 12) * Math.cos(angle), y: dot.y + radius * Math.sin(angle) };
        if (isFree(box)) return taken.push(box) && [{ ...box, dot }];
      }
    }
    return [];
  });
}

function planePlot(member, width) {
  const [names, row, chosen, [layers, heads]] = [headNames(member), rowOf(member), headOf(member), member.headAxes];
  const margin = { l: 48, r: 10, t: 8, b: 42 };
  const least = leastScore();
  const [low, span, height] = [least - 0.1, 1.25 - least, 360];
  const [wide, tall] = [width - margin.l - margin.r, height - margin.t - margin.b];
  const dots = names.map((name, head) => ({ name, head, positional: member.positional[row][head], symbolic: member.symbolic[row][head] }))
    .filter((dot) => dot.positional != null)
    .map((dot) => ({ ...dot, x: (wide * (dot.positional - low)) / span, y: (tall * (dot.symbolic - low)) / span }));
  const standing = (dot) => (dot.head === chosen ? Infinity : Math.abs(member.clearance?.[row][dot.head] ?? 0));
  const labelled = dots.length <= MOST_LABELS ? dots : dots.toSorted((one, other) => standing(other) - standing(one)).slice(0, 12);
  const labels = placeLabels(dots, labelled, wide, tall).map((box) => ({ ...box, x: low + (span * box.x) / wide, y: low + (span * box.y) / tall }));
  const shade = (head) => {
    const layer = Math.floor(head / heads.length);
    return layers.length > 6 ? `hsl(${270 - (200 * layer) / (layers.length - 1)}, 60%, ${28 + (22 * layer) / layers.length}%)` : colour(layer);
  };
  const path = (score) => member[score].slice(0, row + 1).map((all) => all[chosen]);
  const axis = (text) => ({ range: [low, low + span], tickvals: range(5).map((at) => least + (at * (1 - least)) / 4), automargin: false, title: { text, standoff: 4 } });
  const controls = member.positional_shuffled ? [{
    ...quiet, key: "shuffled", glyph: "✕", x: member.positional_shuffled[row], y: member.symbolic_shuffled[row], mode: "markers",
    marker: { symbol: "x-thin", size: 7, color: "#8c8c8c", line: { color: "#8c8c8c", width: 1.2 } },
  }] : [];
  const named = layers.length > 6 ? [0, layers.length >> 1, layers.length - 1] : range(layers.length);
  return {
    swatches: named.map((at) => [`layer ${layers[at]}`, shade(at * heads.length)]),
    traces: [
      { ...quiet, key: row ? "the chosen head's path so far" : undefined, x: path("positional"), y: path("symbolic"), mode: "lines", line: { color: "#aaa", width: 1 } },
      ...controls,
      {
        ...quiet, mode: "lines", line: { color: "#555", width: 0.6 },
        x: labels.flatMap(({ dot, x }) => [dot.positional, x, null]), y: labels.flatMap(({ dot, y }) => [dot.symbolic, y, null]),
      },
      {
        x: dots.map((dot) => dot.positional), y: dots.map((dot) => dot.symbolic), text: dots.map((dot) => dot.name),
        mode: "markers", hoverinfo: "x+y+text",
        marker: {
          size: dots.length > MOST_LABELS ? 7 : 10, opacity: 0.9, color: dots.map(({ head }) => shade(head)),
          symbol: dots.map(({ head }) => (clearAs(member, row, head) ? "diamond" : "circle")),
          line: { color: "black", width: dots.map(({ head }) => (head === chosen ? 2.5 : 0)) },
        },
      },
    ],
    layout: {
      height, margin, xaxis: axis("positional"), yaxis: axis("symbolic"),
      annotations: labels.map(({ dot, x, y }) => ({
        x, y, text: dot.head === chosen ? `<b>${dot.name}</b>` : dot.name, showarrow: false, borderpad: 0,
        xanchor: "center", yanchor: "middle", bgcolor: "white", font: { size: 11, color: shade(dot.head) },
      })),
    },
    onClick: (click) => {
      const label = labels.find((box) => click.across(box.x) <= box.across && click.down(box.y) <= box.down);
      const dot = label?.dot ?? (dots.length && nearest(dots, (one) => Math.hypot(click.across(one.positional), click.down(one.symbolic))));
      if (dot) choose({ head: dot.name });
    },
  };
}

function planeFigure(member) {
  const [names, row] = [headNames(member), rowOf(member)];
  const clear = names.map((name, head) => clearAs(member, row, head) && `${name} as ${clearAs(member, row, head)}`).filter(Boolean);
  const listed = clear.length > 8 ? `${clear.length} of ${names.length} heads` : clear.join(", ") || "no head";
  const caption = ofStep(member.steps[row]) + "Colour is the layer. "
    + (member.clearance ? `Diamonds stand clear of their shuffled control: ${listed}.` : "No shuffled control was recorded.")
    + (names.length > MOST_LABELS ? " The clearest are named; point at any other for its name." : "");
  const title = firstStep === lastStep ? "Both scores of each head" : `Both scores at step ${written(member.steps[row])}`;
  return { id: "plane", title, caption, plot: (width) => planePlot(member, width), table: () => scoreTable(member, [row], range(names.length)) };
}

function frequencyFigures(member) {
  const { detail } = member;
  if (!(detail?.planes.angles?.length > 1)) return [];
  const [{ planes }, frame, head] = [detail, lastAtMost(detail.steps, view.step), headOf(member)];
  const of = (score) => planes[score][frame][head];
  const plot = (width) => ({
    traces: [
      { key: "share of the logit", glyph: "▮", type: "bar", y: of("share"), marker: { color: "#ccc" }, hoverinfo: "y" },
      ...SCORES.map(([name, index]) => ({ key: `plane ${name}`, label: name, y: of(name), mode: "lines+markers", line: { color: colour(index) }, hoverinfo: "y" })),
    ],
    layout: { height: 360, xaxis: { ...ticks(planes.angles, width - 50), title: { text: "radians per token", standoff: 4 } }, yaxis: { range: [leastScore(), 1.04] } },
  });
  return [{
    id: "frequencies", title: `${headNames(member)[head]} by frequency`, plot,
    caption: `${ofStep(detail.steps[frame])}RoPE turns each pair of features at its own speed. Here each pair is scored as a head of its own, over ${detail.basis}. Slow pairs are symbolic by geometry alone, so see which ones carry the logit.`,
    table: () => [["radians per token", "positional", "symbolic", "share"], ...planes.angles.map((angle, at) => [angle, ...["positional", "symbolic", "share"].map((score) => of(score)[at])])],
  }];
}
