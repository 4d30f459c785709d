// All members at once: their phases, and when they turn systematic.

const sweepHeight = () => within(70 + 28 * data.members.length, 170, 560);

function timelineFigure() {
  const members = data.members;
  const half = members.length > 60 ? 0.5 : 0.4;
  const marks = (key, field, symbol, glyph) => ({
    ...quiet, key, glyph, mode: "markers", cliponaxis: false,
    x: members.map((one) => along(one[field])), y: range(members.length),
    marker: { symbol, color: "black", size: members.length > 60 ? 3 : 8 },
  });
  const described = (one) => [literal(one.label),
    ...one.phases.map(([name, start, end]) => `${name}: steps ${written(start)} to ${written(end - 1)}`)].join("<br>");
  const plot = (width) => {
    const most = Math.floor((0.4 * width) / CHARACTER);
    const labels = members.map(({ label }) => (label.length > most ? `${label.slice(0, most >> 1)}…${label.slice(1 - (most >> 1))}` : label));
    const outlines = shownMembers().map(({ index }) => [0, 1, index - half, index + half]);
    return {
      traces: [
        ...phaseBands(members.map((one, row) => [one, row - half, row + half])).map((one) => ({ ...one, key: one.phase })),
        ...[marks("turns systematic", "transition", "circle", "●"), marks("diverged", "diverged", "x", "✕")]
          .filter((trace) => trace.x.some((step) => step != null)),
        { ...rectangles(outlines), mode: "lines", line: { color: colour(0), width: 2 }, cliponaxis: false },
        cursor(-0.5, members.length - 0.5),
        { mode: "markers", opacity: 0, hoverinfo: "text", x: members.map(() => 0), y: range(members.length), text: members.map(described) },
      ],
      layout: {
        height: sweepHeight(), hovermode: "y", hoverdistance: -1,
        xaxis: stepAxis(width - CHARACTER * Math.max(...labels.map((label) => label.length)) - 30),
        yaxis: { ...rowTicks(labels, 0.8 * (sweepHeight() - 60)), range: [members.length - 0.4, -0.6], showgrid: false, ticklabelstandoff: 6 },
      },
      onClick: (click) => {
        const member = members[within(Math.round(click.y), 0, members.length - 1)];
        const boundary = click.x < 0 ? null : boundaryNear(member, (step) => click.across(along(step)));
        choose({ member, step: boundary ?? view.step });
      },
    };
  };
  const table = () => [["member", "phase", "first step", "last step"],
    ...members.flatMap((one) => one.phases.map(([name, start, end]) => [one.label, name, start, end - 1]))];
  const caption = "Click a member's name or row to choose it, or a boundary to go to that step.";
  return { id: "timeline", title: "Each member's phases", caption, isWide: true, plot, table };
}

function turningFigure() {
  const { axis, labels, members, medians } = data.conditions;
  const points = members.flatMap((seeds, place) => seeds.map((id, at) => ({
    member: data.members[id], x: place + (0.5 * (at + 0.5)) / seeds.length - 0.25,
  })));
  const kinds = [
    ["turns systematic", (one) => one.transition, "circle", "●", colour(0)],
    ["leaves its shortcut", (one) => one.heuristicEnd, "square", "■", colour(1)],
    ["not systematic by then", (one) => (one.transition == null && one.diverged == null ? one.last : null), "triangle-up-open", "△", colour(0)],
    ["diverged", (one) => one.diverged, "x", "✕", "black"],
  ];
  const marks = ([key, stepOf, symbol, glyph, color]) => ({
    key, glyph, mode: "markers", cliponaxis: false, hoverinfo: "text",
    x: points.map((one) => one.x), y: points.map((one) => stepOf(one.member)),
    text: points.map((one) => `${literal(one.member.label)}<br>${key}: ${stepOf(one.member)}`),
    marker: { symbol, color, size: points.length > 60 ? 5 : 9 },
  });
  const median = {
    key: "median of seeds", glyph: "━", mode: "markers", y: medians, hoverinfo: "y",
    marker: { symbol: "line-ew-open", color: "black", size: 16, line: { width: 2 } },
  };
  const dots = points.flatMap((one) => kinds.map(([, stepOf]) => ({ ...one, step: stepOf(one.member) }))).filter((one) => one.step != null);
  const plot = (width) => ({
    traces: [...kinds.map(marks), median].filter((trace) => trace.y.some((step) => step != null)),
    layout: {
      height: Math.max(sweepHeight(), 220 + (ticks(labels, width - 70).tickangle ? CHARACTER * Math.max(...labels.map((label) => label.length)) : 0)),
      xaxis: { ...ticks(labels, width - 70), title: { text: literal(axis), standoff: 4 }, range: [-0.5, labels.length - 0.5] },
      yaxis: { title: { text: "step" }, rangemode: "tozero" },
    },
    onClick: (click) => {
      const { member, step } = nearest(dots, (one) => Math.hypot(click.across(one.x), click.down(one.step)));
      choose({ member, step });
    },
  });
  const table = () => [["member", ...kinds.map(([key]) => key)],
    ...points.map(({ member }) => [member.label, ...kinds.map(([, stepOf]) => stepOf(member))])];
  return dots.length ? [{ id: "turning", title: "When each turns systematic", plot, table }] : [];
}

const sweepFigures = () => [timelineFigure(), ...(data.members.length > 1 ? turningFigure() : [])];
