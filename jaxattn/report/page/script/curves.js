// One member's results against the step.

const isBaseline = (name) => /( model|^uniform|^shuffled|^the whole input)$/.test(name);
const curveTable = (member, lines) => [["step", ...lines.map(([name]) => name)],
  ...member.steps.map((step, row) => [step, ...lines.map(([, values]) => values[row])])];

// Bars just above the curves, for the member's steering, penalties and stages.
const acts = (member, top) => (member.acts ?? []).map(([name, start, end], at) => ({
  ...quiet, key: name, x: [start, end].map(along), y: [0, 0].fill(top(at)),
  mode: "lines", line: { color: colour(data.lines.length - 1 + at), width: 6 },
}));

function curvesPlot(member, id, lines, { low, high, height, style, format, stackgroup }) {
  const top = (count) => high + 0.03 * (high - low) * (count + 1);
  const curves = lines.map(([name, values], index) => ({
    key: `${id}.${name}`, label: `${name}: ${values[rowOf(member)] == null ? "none" : format(values[rowOf(member)])}`,
    x: member.steps.map(along), y: values, connectgaps: true, line: style(name, index), stackgroup, stackgaps: "interpolate",
    mode: values.length > 12 ? "lines" : "lines+markers", cliponaxis: false,
    customdata: member.steps, hovertemplate: `${literal(name).replaceAll("%", "&#37;")}<br>step %{customdata}: %{y}<extra></extra>`,
  }));
  return (width) => ({
    traces: [...phaseBands([[member, low, high]]), ...curves, ...acts(member, top), cursor(low, high)],
    layout: { height, xaxis: stepAxis(width - 60), yaxis: { range: [low, member.acts?.length ? top(member.acts.length) : high] } },
    onClick: (click) => choose({ step: stepNear(member, (step) => click.across(along(step))) }),
  });
}

// A single checkpoint has no curves.
function barsPlot(lines) {
  const values = lines.map(([, [value]]) => value);
  return () => ({
    traces: [{
      type: "bar", orientation: "h", x: values, y: range(lines.length), text: values, hoverinfo: "x",
      marker: { color: lines.map(([name]) => (isBaseline(name) ? "#ccc" : colour(0))) },
    }],
    layout: { height: 50 + 26 * lines.length, yaxis: { ...rowTicks(lines.map(([name]) => name), Infinity), autorange: "reversed" } },
  });
}

function behaviourFigures(member) {
  const title = !data.conditions ? "The answer" : `Accuracy${member.curves?.some(([name]) => name.startsWith("follows")) ? " and shortcut use" : ""}`;
  if (!member.steps?.length) return [message("behaviour", title, "The page has no curves for this member.")];
  if (!member.curves.length || firstStep === lastStep && !data.conditions) return [];
  // The last few curves are the levels of difficulty, from the easiest.
  const firstLevel = member.curves.length - (member.levels ?? 0);
  const style = (_, index) => (index < firstLevel
    ? { color: index ? colour(index - 1) : "black", dash: index > 1 ? "dash" : undefined }
    : { color: `hsl(265, 45%, ${75 - (55 * (index - firstLevel + 1)) / member.levels}%)`, width: 1.2 });
  const format = (share) => `${(100 * share).toFixed(1)}%`;
  return [{
    id: "behaviour", title, isWide: true, caption: ofStep(member.steps[rowOf(member)]) + (member.remark ?? ""),
    plot: curvesPlot(member, "behaviour", member.curves, { low: 0, high: 1.02, height: 300, style, format }),
    table: () => curveTable(member, member.curves),
  }];
}

function shortcutFigures(member) {
  const title = "Simple rules that explain its wrong answers";
  if (!member.shortcuts) return [];
  if (!member.shortcuts.length) return [message("shortcuts", title, "None of the rules that were tried fits.")];
  const caption = "Agreement is how often it gives the rule's answer where that is wrong. The baseline has its answers shuffled, or for a constant is a guess.";
  return [{ id: "shortcuts", title, caption, table: () => [["rule", "steps", "agreement", "baseline", "errors explained"], ...member.shortcuts] }];
}

// Where it fails at the end: by the file's strata, and on single examples.
function failureFigures(member) {
  const { byLevel, detail } = member;
  const levels = {
    id: "levels", title: "Accuracy by level, at the last evaluation",
    table: () => [["column", "level", "examples", "best shortcut", "accuracy"], ...byLevel],
  };
  const wrong = {
    id: "wrong", title: `Wrong answers at step ${written(detail?.wrong?.step ?? 0)}`, isWide: true,
    caption: "These are the first evaluation examples that it gets wrong, when it always takes its likeliest token.",
    table: () => [["the example, and its right answer", "the model writes"], ...detail.wrong.rows],
  };
  return [...(byLevel?.length ? [levels] : []), ...(detail?.wrong?.rows.length ? [wrong] : [])];
}

// The loss, and whatever else was recorded: a figure for each.
function resultFigures(member) {
  return (member.results ?? []).map(([name, lines], at) => {
    const sideBySide = shownMembers().flatMap((one) => one.results?.find(([other]) => other === name)?.[1] ?? []);
    const values = sideBySide.flatMap(([, line]) => line).filter((value) => value != null);
    const stackgroup = name === "strategy_weight" ? name : undefined;
    const [low, high] = stackgroup ? [0, 1] : [Math.min(0, ...values), 1.04 * (Math.max(0, ...values) || 1)];
    const style = (label, index) => ({ color: colour(index), dash: isBaseline(label) ? "dash" : undefined });
    return {
      id: `result-${at}`, title: name.replaceAll("_", " "), table: () => curveTable(member, lines),
      plot: member.steps.length === 1 ? barsPlot(lines) : curvesPlot(member, name, lines, { low, high, height: 210, style, format: String, stackgroup }),
    };
  });
}
