// The axis of steps that figures share, and what stands behind their curves.

// On a logarithmic axis, step 0 lies a little before the first step that was measured.
const unit = Math.max(1, Math.min(lastStep, ...measured.map((one) => one.steps.find((step) => step > 0) ?? Infinity)) / 2);

// From 0 at the first step to 1 at the last.
function along(step) {
  const scaled = (one) => (view.isLog ? Math.log(one + unit) : one);
  return step == null ? null : (scaled(step) - scaled(firstStep)) / (scaled(lastStep) - scaled(firstStep) || 1);
}

const brief = (step) => (step >= 1e6 ? `${step / 1e6}M` : step >= 1e4 ? `${step / 1e3}k` : written(step));

// Round steps that keep apart on an axis of so many pixels.
function stepTicks(pixels) {
  const round = range(8).flatMap((power) => [1, 2, 5].map((lead) => lead * 10 ** power));
  const gap = round.find((one) => (pixels * one) / (lastStep - firstStep || 1) >= 52) ?? lastStep;
  const even = range(Math.floor((lastStep - firstStep) / gap) + 2).map((at) => (Math.floor(firstStep / gap) + at) * gap);
  const wanted = view.isLog && lastStep > 20 * firstStep ? [0, ...round.filter((_, at) => at % 3 === 0).reverse(), ...round] : even;
  const kept = [];
  for (const step of wanted.filter((one) => one >= firstStep && one <= lastStep)) {
    if (kept.every((other) => pixels * Math.abs(along(step) - along(other)) >= 36)) kept.push(step);
  }
  return kept;
}

function stepAxis(pixels) {
  const steps = stepTicks(pixels);
  return { title: { text: "step", standoff: 4 }, range: [0, 1], tickvals: steps.map(along), ticktext: steps.map(brief), tickangle: 0 };
}

// One trace of rectangles, each given as [left, right, bottom, top].
const rectangles = (boxes) => ({
  ...quiet,
  x: boxes.flatMap(([left, right]) => [left, right, right, left, left, null]),
  y: boxes.flatMap(([, , bottom, top]) => [bottom, bottom, top, top, bottom, null]),
});

// Each strip is [member, bottom, top], and may have its own function from a step to its place.
const phaseBands = (strips) => Object.entries(data.phases).map(([phase, fillcolor]) => ({
  ...rectangles(strips.flatMap(([member, bottom, top, place = along]) => member.phases
    .filter(([name]) => name === phase)
    .map(([, start, end]) => [place(start), place(Math.min(end, lastStep)), bottom, top]))),
  phase, fillcolor, mode: "none", fill: "toself",
})).filter((trace) => trace.x.length);

const cursor = (bottom, top) => ({
  ...quiet, x: [view.step, view.step].map(along), y: [bottom, top], mode: "lines", cliponaxis: false,
  line: { color: "black", width: 1.5 },
});

// `distance` gives the pixels from a click to a step. A boundary wins if it is close.
function boundaryNear(member, distance) {
  const close = boundaries(member).filter((step) => distance(step) <= 6);
  return close.length ? nearest(close, distance) : null;
}

const stepNear = (member, distance) => boundaryNear(member, distance) ?? nearest(member.steps, distance);

// Says so if what is shown is not of the chosen step.
const ofStep = (step) => (step === view.step || firstStep === lastStep ? ""
  : `Values are of step ${written(step)}, the ${step < view.step ? "last" : "first"} that was measured ${step < view.step ? "before" : "after"} step ${written(view.step)}. `);
