// All members at once: their phases, and when they turn systematic.

const sweepHeight = () => within(70 + 28 * data.members.length, 170, 560);

const intervalOf = (member) => (member.transition == null ? null : member.phases.at(-1)[3]);
const span = (low, high) => (low == null ? "" : high == null ? `${written(low)} or later` : `${written(low)} to ${written(high)}`);
// One trace of lines, each given as [x0, x1, y0, y1].
const whiskers = (ends) => ({
  ...quiet, mode: "lines", x: ends.flatMap(([x0, x1]) => [x0, x1, null]), y: ends.flatMap(([, , y0, y1]) => [y0, y1, null]),
});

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
    const labels = members.map((one) => wrapped(listedAs(one), (0.45 * width) / CHARACTER));
    const labelHeight = 4 + 15 * Math.max(...labels.map((label) => label.length));
    const height = Math.max(sweepHeight(), 70 + labelHeight * Math.min(members.length, 30));
    const stride = Math.ceil((labelHeight * members.length) / (height - 70));
    const named = range(members.length).filter((row) => row % stride === 0);
    const intervals = members.filter(intervalOf).map((one) => [...intervalOf(one).map(along), one.index, one.index]);
    const outlines = shownMembers().map(({ index }) => [0, 1, index - half, index + half]);
    return {
      traces: [
        ...phaseBands(members.map((one, row) => [one, row - half, row + half])).map((one) => ({ ...one, key: one.phase })),
        ...[marks("turns systematic", "transition", "circle", "●"), marks("diverged", "diverged", "x", "✕")]
          .filter((trace) => trace.x.some((step) => step != null)),
        ...(intervals.length ? [{ ...whiskers(intervals), key: "its 95% interval", line: { color: "black", width: 1 } }] : []),
        { ...rectangles(outlines), mode: "lines", line: { color: colour(0), width: 2 }, cliponaxis: false },
        cursor(-0.5, members.length - 0.5),
        { mode: "markers", opacity: 0, hoverinfo: "text", x: members.map(() => 0), y: range(members.length), text: members.map(described) },
      ],
      layout: {
        height, hovermode: "y", hoverdistance: -1,
        xaxis: stepAxis(width - CHARACTER * longest(labels) - 30),
        yaxis: { tickvals: named, ticktext: named.map((row) => asLines(labels[row])), range: [members.length - 0.4, -0.6], showgrid: false, ticklabelstandoff: 6 },
      },
      onClick: (click) => {
        // A name is taller than its row if there are many.
        const member = members[nearest(click.x < 0 ? named : range(members.length), click.down)];
        const boundary = click.x < 0 ? null : boundaryNear(member, (step) => click.across(along(step)));
        choose({ member, step: boundary ?? view.step });
      },
    };
  };
  const rows = (one) => [
    ...one.phases.map(([name, start, end, interval]) => [one.label, name, start, end - 1, start ? span(...interval ?? []) : ""]),
    ...(one.diverged == null ? [] : [[one.label, "diverged", one.diverged, "", ""]]),
  ];
  const table = () => [["member", "phase", "first step", "last step", "95% interval of the first"], ...members.flatMap(rows)];
  const caption = "Click a member's name or row to choose it, or a boundary to go to that step.";
  return { id: "timeline", title: "Each member's phases", caption, isWide: true, plot, table };
}

function turningFigure() {
  const { axis, groups } = data.conditions;
  const seedsOf = ({ seeds }) => `${seeds} seed${seeds > 1 ? "s" : ""}`;
  const points = groups.flatMap(({ members: seeds }, place) => seeds.map((id, at) => ({
    isAlone: seeds.length === 1, member: data.members[id], x: place + (0.5 * (at + 0.5)) / seeds.length - 0.25,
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
    key: "median of seeds", glyph: "━", mode: "markers", y: groups.map((one) => one.median ?? null), hoverinfo: "y",
    marker: { symbol: "line-ew-open", color: "black", size: 16, line: { width: 2 } },
  };
  const ofOneSeed = {
    ...whiskers(points.filter((one) => one.isAlone && intervalOf(one.member)).map(({ x, member }) => [x, x, ...intervalOf(member)])),
    key: "95% interval over examples", line: { color: colour(0), width: 1.5 },
  };
  const ofMedian = {
    ...whiskers(groups.flatMap((one, at) => (one.median == null ? [] : [[at, at, one.low, one.high ?? lastStep]]))),
    key: "the median's interval", line: { color: "black", width: 1.5 },
  };
  const dots = points.flatMap((one) => kinds.map(([, stepOf]) => ({ ...one, step: stepOf(one.member) }))).filter((one) => one.step != null);
  const axisOfGroups = (width) => {
    const room = (width - 70) / groups.length;
    const isTurned = room < CHARACTER * Math.min(14, longest(groups.map((one) => [one.label, seedsOf(one)]))) + 6;
    const labels = groups.map((one) => (isTurned
      ? wrapped([one.label, seedsOf(one)].filter(Boolean).join(", "), 40)
      : [...wrapped(one.label, (room - 6) / CHARACTER).filter(Boolean), seedsOf(one)]));
    const lines = Math.max(...labels.map((label) => label.length));
    const kept = range(groups.length).filter((at) => !isTurned || at % Math.ceil((15 * lines) / room) === 0);
    const xaxis = { tickvals: kept, ticktext: kept.map((at) => asLines(labels[at])), tickangle: isTurned ? -90 : 0 };
    return { xaxis, height: 220 + (isTurned ? CHARACTER * longest(labels) : 15 * lines) };
  };
  const plot = (width) => {
    const { xaxis, height } = axisOfGroups(width);
    return {
      traces: [ofOneSeed, ofMedian, ...kinds.map(marks), median].filter((trace) => trace.y.some((step) => step != null)),
      layout: {
        height: Math.max(sweepHeight(), height), yaxis: { title: { text: "step" }, rangemode: "tozero" },
        xaxis: { ...xaxis, title: { text: literal(axis), standoff: 4 }, range: [-0.5, groups.length - 0.5] },
      },
      onClick: (click) => {
        const { member, step } = nearest(dots, (one) => Math.hypot(click.across(one.x), click.down(one.step)));
        choose({ member, step });
      },
    };
  };
  const ofSeeds = (group) => [`median of ${[group.label, seedsOf(group)].filter(Boolean).join(", ")}`, group.median ?? "not reached", "", "", "",
    group.median == null ? "" : `${span(group.low, group.high)} (${Math.round(100 * group.coverage)}%)`];
  const ofMember = (member) => [member.label, ...kinds.map(([, stepOf]) => stepOf(member)), span(...intervalOf(member) ?? [])];
  const table = () => [["member", ...kinds.map(([key]) => key), "interval of its turning"],
    ...groups.flatMap((group) => [...(group.members.length > 1 ? [ofSeeds(group)] : []), ...group.members.map((id) => ofMember(data.members[id]))])];
  const caption = groups.some((one) => one.members.length === 1) ? "One seed's interval covers the choice of evaluation examples. Other seeds may differ by more." : "";
  return dots.length ? [{ id: "turning", title: "When each turns systematic", caption, isTimeless: true, plot, table }] : [];
}

const sweepFigures = () => [timelineFigure(), ...(data.members.length > 1 ? turningFigure() : [])];
