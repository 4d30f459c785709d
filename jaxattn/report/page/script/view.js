// What the page holds, what the reader has chosen, and the address that keeps that choice.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
data.members.forEach((member, index) => (member.index = index));

const range = (count) => [...Array(count).keys()];
const within = (value, least, most) => Math.max(least, Math.min(value, most));
const nearest = (items, distance) => items.reduce((best, one) => (distance(one) < distance(best) ? one : best));
const lastAtMost = (steps, step) => Math.max(0, steps.findLastIndex((one) => one <= step));
const written = (count) => count.toLocaleString("en");

const measured = data.members.filter((member) => member.steps?.length);
const lastStep = Math.max(0, ...data.members.map((member) => member.last ?? member.steps?.at(-1) ?? 0));
const firstStep = Math.min(lastStep, ...data.members.map((one) => one.phases[0]?.[1] ?? one.steps?.[0] ?? Infinity));
const boundaries = (member) => member.phases.map(([, start]) => start);

// Negative attention weights can give negative scores.
const isBelowZero = (member) => [member.positional, member.symbolic].flat(2).some((score) => score < -0.03);
const leastScore = () => (shownMembers().some(isBelowZero) ? -1 : 0);
const listedAs = (member) => member.label + (member.diverged == null ? "" : " (diverged)");

function headNames(member) {
  const [layers, heads] = member.detail?.headAxes ?? member.headAxes ?? [[], []];
  return layers.flatMap((layer) => heads.map((head) => `L${layer}H${head}`));
}

// `step` and `head` outlast a visit to a member that lacks them.
const view = {};
const shownMembers = () => [view.member, view.compare].filter(Boolean);
const headOf = (member) => Math.max(0, headNames(member).indexOf(view.head));
const rowOf = (member) => lastAtMost(member.steps, view.step);

// The steps at which the slider stops.
function stops() {
  const all = shownMembers().flatMap((member) => [...(member.steps ?? []), ...boundaries(member)]);
  return [...new Set(all)].sort((one, other) => one - other);
}

function readAddress() {
  wasSliding = false;
  const given = new URLSearchParams(location.hash.slice(1));
  const number = (key) => (/^\d+$/.test(given.get(key)) ? Number(given.get(key)) : null);
  const [member, compare] = given.has("member") ? [number("member"), number("compare")] : data.opening;
  const steps = measured[0]?.steps ?? [];
  const isDenseEarly = firstStep === 0 && lastStep > 100 && steps[steps.length >> 1] < 0.35 * steps.at(-1);
  Object.assign(view, {
    member: data.members[member] ?? data.members[data.opening[0]],
    compare: data.members[compare] ?? null,
    step: within(number("step") ?? lastStep, firstStep, lastStep),
    head: given.get("head"),
    example: number("example") ?? 0,
    isLog: given.has("axis") ? given.get("axis") === "log" : isDenseEarly,
    hidden: new Set(given.getAll("hide")),
    figure: given.get("figure"),
  });
}

// Back undoes each choice. A row of moves of the slider counts as one.
let wasSliding = false;
function writeAddress(isSliding) {
  const head = headNames(view.member)[headOf(view.member)];
  const parts = new URLSearchParams([
    ["member", view.member.index],
    ...(view.step === lastStep ? [] : [["step", view.step]]), // So a watched page follows the last.
    ...(head ? [["head", head]] : []),
    ...(view.compare ? [["compare", view.compare.index]] : []),
    ...(view.example ? [["example", view.example]] : []),
    ["axis", view.isLog ? "log" : "linear"],
    ...[...view.hidden].map((key) => ["hide", key]),
  ]);
  if (location.hash === `#${parts}`) return;
  history[isSliding && wasSliding ? "replaceState" : "pushState"](null, "", `#${parts}`);
  wasSliding = isSliding;
}
