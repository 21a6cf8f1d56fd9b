const [SLOWER, FASTER, SAME] = ["#d9480f", "#1c7ed6", "#6b7480"];
const LABELS = ["A", "B"];

const signed = us => `${us < 0 ? "−" : "+"}${duration(Math.abs(us))}`;
const cell = (words, properties = {}) => element("td", properties, words);

function drawVerdict() {
  coloured(find("#verdict"), { slower: SLOWER, faster: FASTER, same: SAME }[report.verdict]);
  find("#verdict h3").textContent = report.headline;
  find("#verdict ul").append(...report.sides.map((side, at) => element("li", {}, element("b", {}, `${LABELS[at]}: `), side.overview)));
}

function drawTables() {
  const names = report.differences.map(([, name]) => name);
  hasBody("#differences", names.length);
  find("#differences tbody").append(...report.differences.map(([kind, name, status, before, after, extra]) => element(
    "tr", {},
    nameCell(name, names),
    cell(signed(extra), { style: `font-weight: 600; color: ${extra > 0 ? SLOWER : FASTER}` }),
    cell(kind),
    status === "new" ? cell("new", { className: "missing" }) : cell(duration(before)),
    status === "vanished" ? cell("vanished", { className: "missing" }) : cell(duration(after)),
  )));
  find("#setup").hidden = !report.setup.length;
  find("#setup tbody").append(...report.setup.map(row => element("tr", {}, ...row.map(words => cell(words, { className: "name" })))));
}

// The two sides stand beside each other, on one axis of time.
function drawSteps() {
  const [unit, scale] = unitOf(largest(report.sides.flatMap(side => side.durs)));
  const parts = report.parts.filter(([name]) => report.sides.some(side => Object.hasOwn(side.parts, name)));
  const traces = report.sides.flatMap((side, at) => parts.filter(([name]) => Object.hasOwn(side.parts, name)).map(([name, title]) => ({
    type: "bar", xaxis: at ? "x2" : "x", y: side.parts[name].map(us => us / scale), marker: { color: colourOf(name) }, hoverinfo: "text",
    hovertext: side.numbers.map((number, row) => plain(`Step ${number}: ${duration(side.durs[row])}. ${title}: ${duration(side.parts[name][row])}`)),
  })));
  const [xaxis, xaxis2] = [[0, 0.49], [0.51, 1]].map((domain, at) => axis({
    domain, showticklabels: false, fixedrange: true, title: axisTitle(plain([LABELS[at], report.sides[at].whose].filter(Boolean).join(", "))),
  }));
  const yaxis = axis({ title: axisTitle(unit), fixedrange: true });
  draw(find("#steps .chart"), traces, { height: 260, barmode: "stack", bargap: 0.1, xaxis, xaxis2, yaxis });
  find("#steps .legend").append(...parts.map(([name, title]) => legendEntry(name, title)));
  say("#steps", ...report.sides.map((side, at) => side.binSize > 1 && `Each bar of ${LABELS[at]} is the slowest of ${count(side.binSize)} steps.`));
}

// A box is tinted by how much of its time is new or gone, once that is more than the samples' own noise.
function tint([before, after], wholes) {
  const noise = 2 * Math.sqrt([before, after].reduce((sum, us, at) => sum + (us * (wholes[at] - us)) / report.flame.samples[at], 0));
  const share = Math.abs(after - before) > noise ? Math.abs(after - before) / Math.max(before, after) : 0;
  return share > 0.02 ? `color-mix(in srgb, ${after > before ? SLOWER : FASTER} ${15 + 45 * share}%, #fff)` : "#e6e9ee";
}

function drawFlame(root = -1) {
  const { nodes, samples } = report.flame;
  const [parents, times] = [nodes.map(([parent]) => parent), [0, 1].map(at => nodes.map(node => node[4 + at]))];
  const wholes = times.map(side => side.reduce((whole, us, node) => whole + (parents[node] < 0 ? us : 0), 0));
  function describe(node) {
    const [, name, file, isOwn, before, after] = nodes[node];
    const title = `${name} (${file}): ${signed(after - before)} a step, from ${duration(before)} to ${duration(after)}`;
    return { name, title, style: `background: ${tint([before, after], wholes)}; font-weight: ${isOwn ? 700 : 400}` };
  }
  const zoom = (next, focused) => focusBox(drawFlame(next), focused);
  say(
    "#flame",
    `An estimate from ${plural(samples[0], "sample")} of A and ${count(samples[1])} of B. Orange takes longer in B, and blue less long.`,
    "What vanished shows with the widths of A. Your own code is bold. Click a function to zoom, and again to go back.",
  );
  return drawBoxes({ parents, sizes: times[find("#flame select").value], root, describe, zoom });
}

drawVerdict();
drawNotes();
drawTables();
drawSteps();
if (hasBody("#flame", report.flame)) drawFlame();
find("main").removeAttribute("aria-busy");
