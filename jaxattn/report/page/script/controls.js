// The controls, and drawing the whole page from the view.

const SECTIONS = {
  "of-behaviour": (member) => [...behaviourFigures(member), ...shortcutFigures(member), ...failureFigures(member)],
  "of-evidence": evidenceFigures,
  "of-heads": headFigures,
  "of-example": exampleFigures,
  "of-circuit": circuitFigures,
  "of-results": (member) => [...resultFigures(member), ...mapFigures(member)],
};

function fill(id, labels, chosen) {
  const select = byId(id);
  const isSame = labels.length === select.length && labels.every((label, at) => select[at].label === label);
  if (!isSame) select.replaceChildren(...labels.map((label) => Object.assign(new Option(label), { label })));
  select.selectedIndex = chosen;
  select.previousElementSibling.textContent = labels[chosen] ?? "";
  select.closest("label").hidden = labels.length < 2;
}

function showControls() {
  const { member, compare, step } = view;
  const [labels, steps, examples] = [data.members.map(listedAs), stops(), member.detail?.examples ?? []];
  fill("member", labels, member.index);
  fill("compare", labels.length > 1 ? ["none", ...labels] : [], (compare?.index ?? -1) + 1);
  fill("head", headNames(member), headOf(member));
  fill("example", examples.map((one) => one.name), examples.indexOf(exampleOf(member)));
  Object.assign(byId("step"), { max: Math.max(steps.length - 1, 0), value: lastAtMost(steps, step), ariaValueText: String(step) });
  Object.assign(byId("at"), { min: firstStep, max: lastStep, value: step });
  byId("log").checked = view.isLog;
  for (const control of document.querySelectorAll(".of-steps")) control.hidden = firstStep === lastStep;

  const focused = [...byId("jumps").children].indexOf(document.activeElement);
  byId("jumps").replaceChildren(...member.phases.map(([name, start, end]) => {
    const ariaCurrent = String(start <= step && step < end);
    const button = element("button", { type: "button", ariaCurrent, onclick: () => choose({ step: start }) }, `${name} from ${written(start)}`);
    button.style.background = data.phases[name];
    return button;
  }));
  byId("jumps").children[focused]?.focus({ preventScroll: true });
}

function showSettings({ label, run = 0, changed = {}, isPartial }) {
  const settings = { ...(isPartial ? {} : data.settings[run]), ...changed };
  byId("whose").textContent = data.members.length > 1 ? `of member ${label}` : "";
  byId("settings").textContent = Object.entries(settings).filter(([, value]) => value != null).map(([key, value]) => `${key}: ${value}`).join("\n");
}

function show(isHurried = false) {
  showControls();
  showSettings(view.member);
  document.body.classList.toggle("comparing", Boolean(view.compare));
  const placed = data.conditions ? sweepFigures().map((figure) => [byId("sweep"), figure]) : [];
  for (const [id, figuresOf] of Object.entries(SECTIONS)) {
    const before = placed.length;
    byId(id).querySelectorAll(".side").forEach((side, at) => {
      const member = shownMembers()[at];
      side.hidden = !member;
      if (!member) return;
      side.dataset.member = member.label;
      side.firstElementChild.textContent = member.outcome && `Member ${member.label}, ${member.outcome}`;
      placed.push(...figuresOf(member).map((figure) => [side, { ...figure, id: figure.id + (at ? "-beside" : "") }]));
    });
    byId(id).hidden = placed.length === before;
  }
  showFigures(placed, isHurried);
}

// While the slider is dragged, only what is in sight is drawn, and the address waits.
function choose(change, isDragging = false, isSliding = false) {
  Object.assign(view, change);
  show(isDragging);
  if (!isDragging) writeAddress(isSliding);
}

// Leaving the box ends the typing. If a click does that, drawing now would move what is under it.
let isPressedElsewhere = false;
addEventListener("pointerdown", (event) => (isPressedElsewhere = event.target !== byId("at")), true);
for (const event of ["pointerup", "keydown"]) addEventListener(event, () => (isPressedElsewhere = false), true);

function typed({ target }) {
  if (target.value !== "") view.step = within(Math.round(target.valueAsNumber), firstStep, lastStep);
  if (isPressedElsewhere) addEventListener("click", (event) => event.target.closest("a") || choose({}), { once: true });
  else choose({});
}

const selected = (event) => event.target.selectedIndex;
byId("member").oninput = (event) => choose({ member: data.members[selected(event)] });
byId("compare").oninput = (event) => choose({ compare: data.members[selected(event) - 1] ?? null });
byId("head").oninput = (event) => choose({ head: event.target.value });
byId("example").oninput = (event) => choose({ example: selected(event) });
byId("step").oninput = (event) => choose({ step: stops()[event.target.value] ?? view.step }, true);
byId("step").onchange = () => choose({}, false, true);
byId("log").oninput = (event) => choose({ isLog: event.target.checked });
byId("at").onchange = typed;

// What takes the focus, or is linked to, stops below the bar.
const bar = document.querySelector("nav");
const keepClearOfBar = () => (document.documentElement.style.scrollPaddingTop = `${bar.offsetHeight + 8}px`);
new ResizeObserver(keepClearOfBar).observe(bar);

// The address alone says what is shown, whatever a browser restores of the controls after Back.
for (const event of ["pageshow", "hashchange"]) {
  addEventListener(event, () => {
    readAddress();
    show();
    keepClearOfBar();
    byId(view.figure)?.closest("figure")?.scrollIntoView();
  });
}

// A link to the present address would do nothing, though the reader may have scrolled or typed.
addEventListener("click", ({ target }) => target.closest("a")?.href === location.href && dispatchEvent(new Event("hashchange")));

let drawnWidth = document.body.clientWidth;
new ResizeObserver(() => {
  if (view.member && drawnWidth !== document.body.clientWidth) requestAnimationFrame(() => show());
  drawnWidth = document.body.clientWidth;
}).observe(document.body);

if (data.refresh) {
  const isTyping = () => document.activeElement === byId("at") && byId("at").valueAsNumber !== view.step;
  const isInUse = () => isTyping() || document.querySelector('[aria-expanded="true"], :is(select:open)');
  setInterval(() => byId("live").checked && !isInUse() && location.reload(), 1000 * data.refresh);
}
