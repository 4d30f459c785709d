// One example: what the model answers, and where its heads look.

const MOST_ROWS = 48;
const exampleOf = (member) => member.detail?.examples[Math.min(view.example, member.detail.examples.length - 1)];

function attentionMap(id, title, rows, rowNames, tokens, onRow) {
  const height = within(24 * rows.length, 90, 16 * Math.max(MOST_ROWS, onRow ? rows.length : 0));
  const room = Math.min(120, CHARACTER * Math.max(...tokens.map((token) => token.length))) + 30;
  const isShare = rows.flat().every((value) => value >= 0 && value <= 1);
  const plot = (width) => ({
    traces: [{
      type: "heatmap", z: rows, colorscale: "Cividis", colorbar: { thickness: 10 }, hoverinfo: "text+z",
      text: rowNames.map((name) => tokens.map((token) => `${literal(name)} to ${literal(token)}`)),
      zauto: !isShare, zmin: 0, zmax: 1,
    }],
    layout: {
      height: height + room,
      xaxis: { ...ticks(tokens, width - 80 - CHARACTER * Math.max(...rowNames.map((name) => name.length))), showgrid: false },
      yaxis: { ...rowTicks(rowNames, height), autorange: "reversed", showgrid: false },
    },
    onClick: onRow && ((click) => onRow(rowNames[within(Math.round(click.y), 0, rows.length - 1)])),
  });
  return { id, title, plot, isWide: tokens.length > 36, table: () => [["from", ...tokens], ...rows.map((row, at) => [rowNames[at], ...row])] };
}

function exampleFigures(member) {
  if (!member.detail) return [message("attention", "Attention", "Not replayed for this member.")];
  const [{ steps, headAxes }, example, names, head] = [member.detail, exampleOf(member), headNames(member), headOf(member)];
  const [frame, perLayer] = [lastAtMost(steps, view.step), headAxes[1].length];
  const attention = example.attention[frame];
  const isInLayer = (other) => Math.floor(other / perLayer) === Math.floor(head / perLayer);
  const heads = range(names.length).filter((other) => names.length <= MOST_ROWS || isInLayer(other));
  const answer = {
    id: "answer", title: firstStep === lastStep ? "Its answer" : `Its answer at step ${written(steps[frame])}`, isWide: true,
    caption: ofStep(steps[frame]), table: () => [[example.heading, "the model says"], [example.text, example.answers[frame]]],
  };
  const fromAnswer = attentionMap("attention", "Attention from the answer's position",
    heads.map((one) => attention[one][example.row]), heads.map((one) => names[one]), example.tokens, (name) => choose({ head: name }));
  fromAnswer.caption = (heads.length < names.length ? "These are the heads of the chosen head's layer. " : "")
    + "Click a row to choose its head." + (example.firstKey ? ` The first ${example.firstKey} tokens are not drawn.` : "");
  if (attention[head].length < 2) return [answer, fromAnswer];
  const whole = attentionMap("pattern", `All attention of ${names[head]}`, attention[head], example.tokens, example.tokens);
  return [answer, fromAnswer, { ...whole, caption: "Each row is a position, and its cells say where it looks." }];
}
