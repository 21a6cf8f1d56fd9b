// In pixels. Above the tracks is a line of step numbers.
const TRACK = { height: 76, label: 30, numbers: 14, axis: 40 };
const LEAST_GAP = { boundaries: 6, digit: 8 };
const SHORT = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });
const seconds = us => us / 1e6;
const trackTop = index => TRACK.numbers + index * TRACK.height + TRACK.label;
const leftOf = (time, [from, to]) => `left: ${(100 * (time - from)) / (to - from)}%`;

function drawCounters(run) {
  if (!hasBody("#counters", run?.counters.tracks.length)) return;
  const { tracks, count: total } = run.counters;
  const shown = shownTracks(run);
  find("#counters summary").textContent = `${shown.length} of ${plural(tracks.length, "counter")}`;
  find("#counters .tracks").hidden = find("#counters .readout").hidden = !shown.length;
  if (!shown.length) return say("#counters", "No counter is chosen.");

  const { steps, times } = shownStretch();
  const [bars] = steps ? barsWithin(run.steps, steps) : [[]];
  const height = shown.length * TRACK.height;
  const layout = {
    height: TRACK.numbers + height + TRACK.axis, margin: { l: 64, r: 8, t: TRACK.numbers, b: TRACK.axis }, hovermode: false,
    xaxis: axis({
      range: times.map(seconds), anchor: "free", position: 0, ticksuffix: " s", showgrid: false,
      exponentformat: "none", title: axisTitle(run.steps ? "Time since the first step" : "Time"),
    }),
    shapes: bands(run, bars, stretch => stretch.times.map(seconds)),
  };
  const traces = shown.map((track, index) => {
    const suffix = index ? index + 1 : "";
    const bottom = height - (index + 1) * TRACK.height;
    layout[`yaxis${suffix}`] = trackAxis(track, times, [bottom / height, (bottom + TRACK.height - TRACK.label) / height]);
    return {
      type: "scatter", mode: "lines", yaxis: `y${suffix}`,
      x: [...track.times, track.end].map(seconds), y: [...track.values, track.values.at(-1)],
      line: { shape: "hv", width: 1.2, color: "#4a74a8" },
      // Plotly would fill across a gap.
      fill: track.values.includes(null) ? "none" : "tozeroy", fillcolor: "rgba(95,132,179,0.16)",
    };
  });
  draw(find("#counters .chart"), traces, layout, zooming(times.map(seconds), range => zoomToTimes(range.map(time => time * 1e6))));
  find("#counters .labels").replaceChildren(
    ...shown.map((track, index) =>
      element("p", { style: `top: ${trackTop(index) - 2}px` }, element("b", {}, track.title), " ", element("span", {}, track.group)),
    ),
  );
  const hasAllBoundaries = drawBoundaries(run.steps, bars, times);
  readCounters(run, shown, times);
  say(
    "#counters",
    bars.length && (hasAllBoundaries ? "An upright line begins each step." : "Upright lines begin the numbered steps. Zoom in for all."),
    layout.shapes.length && "The same steps are shaded as in the bars.",
    shown.some(track => track.isThinned) && "Long counters are thinned, and keep their peaks.",
    total > tracks.length && `${plural(total - tracks.length, "more counter")} did not fit in this file.`,
  );
}

function trackAxis(track, [from, to], domain) {
  const inView = track.values.filter((_, at) => track.times[at] < to && (track.times[at + 1] ?? track.end) >= from);
  const top = largest(inView);
  const ticks = top ? [0, top] : [0];
  return axis({
    domain, fixedrange: true, range: [Math.min(0, ...inView), top * 1.05 || 1],
    tickvals: ticks, ticktext: ticks.map(tick => `${SHORT.format(tick)} `),
  });
}

// A line where each bar's steps begin, with their number where it fits. Returns whether every step has a line.
function drawBoundaries(steps, bars, times) {
  const layer = find("#counters .boundaries");
  const pixels = time => (layer.clientWidth * (time - times[0])) / (times[1] - times[0]);
  const hasAll = bars.every(bar => bar.first === bar.last) && bars.length * LEAST_GAP.boundaries <= layer.clientWidth;
  let free = -Infinity; // Where the last number ends.
  const lines = bars.flatMap(({ firstRow }) => {
    const start = steps.starts[firstRow];
    if (start < times[0] || start > times[1]) return [];
    const number = count(numberOf(steps, firstRow));
    const width = LEAST_GAP.digit * (number.length + 1);
    const fits = pixels(start) >= free && pixels(start) + width <= layer.clientWidth + LEAST_GAP.digit;
    if (fits) free = pixels(start) + width * (hasAll ? 1 : 2);
    return fits || hasAll ? [element("span", { style: leftOf(start, times) }, fits && number)] : [];
  });
  layer.replaceChildren(...(lines.length ? [element("b", {}, "Step"), ...lines] : []));
  return hasAll;
}
