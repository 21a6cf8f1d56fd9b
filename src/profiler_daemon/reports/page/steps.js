const MOST_BARS = 250;

// The bars for a range of the axis. Each stands for `size` embedded rows, and shows the slowest.
function barsWithin(steps, [from, to]) {
  const rows = [...steps.durs.keys()].filter(row => steps.lasts[row] + 0.5 > from && steps.firsts[row] - 0.5 < to);
  const size = Math.max(1, Math.ceil(rows.length / MOST_BARS));
  const bars = [];
  for (let start = 0; start < rows.length; start += size) {
    const bin = rows.slice(start, start + size);
    const row = bin.reduce((slowest, other) => (steps.durs[other] > steps.durs[slowest] ? other : slowest));
    bars.push({ row, first: steps.firsts[bin[0]], last: steps.lasts[bin.at(-1)] });
  }
  return [bars, size * steps.binSize];
}

function drawSteps(run, range = null) {
  const steps = run?.steps;
  find("#steps .reset").hidden = !range;
  if (!hasBody("#steps", steps)) return;
  const shown = range ?? [steps.firsts[0] - 0.5, steps.lasts.at(-1) + 0.5];
  const [bars, stepsInBar] = barsWithin(steps, shown);
  const [unit, scale] = unitOf(largest(bars.map(bar => steps.durs[bar.row])));
  const parts = report.parts.filter(([name]) => name in steps.parts);
  const fill = bars.length > 150 ? 1 : 0.84;
  const common = {
    type: "bar",
    x: bars.map(bar => (bar.first + bar.last) / 2),
    width: bars.map(bar => (bar.last - bar.first + 1) * fill),
  };
  const heights = values => bars.map(bar => values[bar.row] / scale);
  const describe = ({ row }) => [
    `<b>Step ${steps.numbers[row]}: ${duration(steps.durs[row])}</b>`,
    ...parts
      .filter(([name]) => steps.parts[name][row] > 0)
      .map(([name, title]) => `<span style="color:${colourOf(name)}">■</span> ${title}: ${duration(steps.parts[name][row])}`)
      .reverse(),
  ].join("<br>");
  const traces = parts.map(([name, title]) => ({
    ...common, name: title, y: heights(steps.parts[name]), marker: { color: colourOf(name), line: { width: 0 } }, hoverinfo: "skip",
  }));
  // One clear bar over each stack gives it a single label.
  traces.push({
    ...common, name: "Step", base: 0, y: heights(steps.durs), hovertext: bars.map(describe), hoverinfo: "text",
    marker: { color: parts.length ? "rgba(0,0,0,0)" : colourOf("unmeasured"), line: { width: 0 } },
  });
  const layout = {
    height: 250, barmode: "stack", hovermode: "x",
    xaxis: axis({
      range: [...shown], showgrid: false, tickformat: ",d", dtick: shown[1] - shown[0] < 12 ? 1 : undefined,
      title: axisTitle(steps.isNumbered ? "Step" : "Steps in order of time"),
    }),
    yaxis: axis({ fixedrange: true, ticksuffix: ` ${unit} `, rangemode: "tozero", nticks: 6 }),
    shapes: bands(run, span => [span.steps[0] - 0.5, span.steps[1] + 0.5]),
  };
  draw(find("#steps .chart"), traces, layout, zooming(next => drawSteps(run, next)));
  drawFlame(run, range);
  drawDeviceStrip(run, traces, layout.xaxis);
  find("#steps .legend").replaceChildren(...parts.map(([name, title]) => coloured(element("li", {}, title), colourOf(name))));
  say(
    "#steps",
    run.stepSource && `Steps: ${run.stepSource}.`,
    run.device && "Each is measured on the GPU, until the work that it launched was done.",
    stepsInBar > 1 && `Each bar is the slowest of ${count(stepsInBar)} steps.`,
    "Drag to zoom, and double-click to go back.",
  );
}
