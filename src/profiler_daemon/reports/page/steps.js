const MOST_BARS = 250;
const OPACITY = { otherPart: 0.6, otherStep: 0.35 };
let barCursor = null; // The row that the arrow keys are on.

// The bars for a range of the axis. Each stands for some rows, and shows the slowest, which is its `row`.
function barsWithin(steps, range) {
  const rows = rowsWithin(steps, range);
  const size = rows.length > MOST_BARS ? Math.ceil((range[1] - range[0]) / MOST_BARS / steps.binSize) * steps.binSize : steps.binSize;
  const bars = [];
  for (const bin of Map.groupBy(rows, row => Math.floor((steps.firsts[row] - steps.firsts[0]) / size)).values()) {
    const row = bin.reduce((slowest, other) => (steps.durs[other] > steps.durs[slowest] ? other : slowest));
    bars.push({ row, firstRow: bin[0], lastRow: bin.at(-1), first: steps.firsts[bin[0]], last: steps.lasts[bin.at(-1)] });
  }
  return [bars, size];
}

const partsOf = steps => report.parts.filter(([name]) => name in steps.parts);

function stepTime(steps, row) {
  const which = steps.meanOf?.[row] > 1 ? `Mean of ${count(steps.meanOf[row])} steps from step` : "Step";
  return `${which} ${steps.numbers[row]}: ${duration(steps.durs[row])}`;
}

// Each part's name, and its time in words, from the top of the bar down.
const partTimes = (steps, row) => partsOf(steps)
  .filter(([name]) => steps.parts[name][row] > 0)
  .map(([name, title]) => [name, `${title}: ${duration(steps.parts[name][row])}`])
  .reverse();

// Draws all that has steps for its axis: the bars, the flame graph and the GPU's strip.
function drawSteps(run, range) {
  const steps = run?.steps;
  if (!hasBody("#steps", steps)) return;
  const shown = range ?? wholeStretch(run).steps;
  const [bars, stepsInBar] = barsWithin(steps, shown);
  const [unit, scale] = unitOf(largest(bars.map(bar => steps.durs[bar.row])));
  const traces = barTraces(run, bars, scale);
  const layout = {
    height: 250, barmode: "stack", hovermode: "x",
    xaxis: axis({
      range: [...shown], showgrid: false, tickformat: ",d", dtick: shown[1] - shown[0] < 12 ? 1 : undefined,
      title: axisTitle(steps.isNumbered ? "Step" : "Steps in order of time"),
    }),
    yaxis: axis({ fixedrange: true, ticksuffix: ` ${unit} `, rangemode: "tozero", nticks: 6 }),
    shapes: bands(run, bars, stretch => stretch.steps),
  };
  draw(find("#steps .chart"), traces, layout, zooming(shown, zoomToSteps));
  readBarsByKeys("#steps", steps, bars);
  drawFlame(run, range);
  drawDeviceStrip(run, bars, traces, layout);
  find("#steps .legend").replaceChildren(...partsOf(steps).map(([name, title]) => legendEntry(name, title)));
  nameMarkedFinding(run);
  say(
    "#steps",
    run.stepSource && `Steps: ${run.stepSource}.`,
    run.device && "Each is measured on the GPU, until the work that it launched was done.",
    stepsInBar > 1 && `Each bar is the slowest of ${count(stepsInBar)} steps.`,
    bars.some(({ row }) => steps.meanOf?.[row] > 1) && "Of earlier steps, the journal keeps only means.",
    "Drag to zoom, and double-click to go back. On any chart the arrow keys read values, and + and − zoom.",
  );
}

function barTraces(run, bars, scale) {
  const { steps } = run;
  const parts = partsOf(steps);
  const gap = bars.length > 150 || bars.some(bar => bar.first < bar.last) ? 0 : 0.16;
  const common = {
    type: "bar",
    x: bars.map(bar => (bar.first + bar.last) / 2),
    width: bars.map(bar => bar.last - bar.first + 1 - gap),
  };
  const heights = values => bars.map(bar => values[bar.row] / scale);
  const describe = ({ row }) => [
    `<b>${stepTime(steps, row)}</b>`,
    ...partTimes(steps, row).map(([name, words]) => `<span style="color:${colourOf(name)}">■</span> ${words}`),
  ].join("<br>");
  // Two findings may be about the same steps, so the chosen one's part stands out too.
  const isMarked = markedBars(run, bars);
  const opacity = name => {
    if (!marksOf(run, chosen)) return 1;
    const own = name === chosen.cause || !(chosen.cause in steps.parts) ? 1 : OPACITY.otherPart;
    return isMarked.map(marked => (marked ? own : OPACITY.otherStep));
  };
  const traces = parts.map(([name, title]) => ({
    ...common, name: title, y: heights(steps.parts[name]), hoverinfo: "skip",
    marker: { color: colourOf(name), opacity: opacity(name), line: { width: 0 } },
  }));
  // One clear bar over each stack gives it a single label.
  traces.push({
    ...common, name: "Step", base: 0, y: heights(steps.durs), hovertext: bars.map(describe), hoverinfo: "text",
    marker: { color: parts.length ? "rgba(0,0,0,0)" : colourOf("unmeasured"), line: { width: 0 } },
  });
  return traces;
}

function readBarsByKeys(section, steps, bars) {
  const [chart, readout] = [find(`${section} .chart`), find(`${section} .readout`)];
  let at = bars.findIndex(bar => barCursor !== null && bar.firstRow <= barCursor && barCursor <= bar.lastRow);
  function move(by) {
    if (!bars.length) return;
    at = clamp(at + by, 0, bars.length - 1);
    barCursor = bars[at].row;
    readout.textContent = [stepTime(steps, barCursor), ...partTimes(steps, barCursor).map(([, words]) => words)].join(" · ");
    Plotly.Fx.hover(chart, { xval: (bars[at].first + bars[at].last) / 2 });
  }
  readout.textContent = "";
  if (at >= 0 && document.activeElement === chart) move(0);
  const around = () => (at < 0 ? null : (steps.starts[barCursor] + steps.ends[barCursor]) / 2);
  onKeys(chart, { ...movingKeys(move), ...zoomingKeys(around) });
  chart.onblur = () => Plotly.Fx.unhover(chart);
}
