const TRACK = { height: 70, label: 24, axis: 40 };

// `range` is in microseconds, as the data is.
function drawCounters(run, range = null) {
  if (!hasBody("#counters", run?.counters.tracks.length)) return;
  const { tracks, count: total } = run.counters;
  const shown = tracks.filter(track => track.isShown);
  const chart = find("#counters .chart");
  find("#counters summary").textContent = `${shown.length} of ${plural(tracks.length, "counter")}`;
  find("#counters .tracks").hidden = !shown.length;
  if (!shown.length) return say("#counters", "No counter is chosen.");

  const last = largest([...tracks.map(track => track.times.at(-1)), run.steps?.times[1]].filter(Number.isFinite));
  const first = Math.min(...tracks.map(track => track.times[0]));
  const whole = run.steps?.times ?? [first, Math.max(last, first + 1e6 * (last === first))];
  const [from, to] = range ?? whole;
  const seconds = us => us / 1e6;
  const height = shown.length * TRACK.height;
  const layout = {
    height: height + TRACK.axis, margin: { l: 64, r: 8, t: 0, b: TRACK.axis }, hovermode: "x",
    xaxis: axis({
      range: [from, to].map(seconds), anchor: "free", position: 0, ticksuffix: " s", showgrid: false, exponentformat: "none",
      title: axisTitle(run.steps ? "Time since the first step" : "Time"),
      showspikes: true, spikemode: "across", spikethickness: -2, spikecolor: "#9ba3ae", spikedash: "solid",
    }),
    shapes: bands(run, span => span.times.map(seconds)),
  };
  const traces = shown.map((track, index) => {
    const suffix = index ? index + 1 : "";
    const bottom = height - (index + 1) * TRACK.height;
    const inView = track.values.filter((_, at) => track.times[at] < to && !(track.times[at + 1] <= from));
    const top = largest(inView);
    layout[`yaxis${suffix}`] = axis({
      domain: [bottom / height, (bottom + TRACK.height - TRACK.label) / height], fixedrange: true, ticksuffix: " ",
      tickvals: top ? [0, top] : [0], tickformat: top >= 1000 ? ".3~s" : ".3~g",
      range: [Math.min(0, ...inView), top * 1.05 || 1],
    });
    return {
      type: "scatter", mode: "lines", yaxis: `y${suffix}`,
      // The last value holds to the end.
      x: [...track.times, Math.max(last, whole[1])].map(seconds), y: [...track.values, track.values.at(-1)],
      line: { shape: "hv", width: 1.2, color: "#4a74a8" }, hovertemplate: "%{y:,.4~r}<extra></extra>",
      // Plotly would fill across a gap.
      fill: track.values.includes(null) ? "none" : "tozeroy", fillcolor: "rgba(95,132,179,0.16)",
    };
  });
  draw(chart, traces, layout, zooming(next => drawCounters(run, next && next.map(time => time * 1e6))));
  find("#counters .labels").replaceChildren(
    ...shown.map((track, index) =>
      element("p", { style: `top: ${index * TRACK.height + 6}px` }, element("b", {}, track.title), element("span", {}, track.group)),
    ),
  );
  say(
    "#counters",
    layout.shapes.length && "Slow steps are shaded.",
    shown.some(track => track.isThinned) && "Long counters are thinned, and keep their peaks.",
    total > tracks.length && `${plural(total - tracks.length, "more counter")} did not fit in this file.`,
  );
}

function fillPicker(run) {
  const groups = new Map();
  for (const track of run?.counters.tracks ?? []) {
    if (!groups.has(track.group)) groups.set(track.group, element("fieldset", {}, element("legend", {}, track.group)));
    const onchange = event => {
      track.isShown = event.target.checked;
      drawCounters(run, find("#counters .chart").layout?.xaxis.range.map(time => time * 1e6));
    };
    const box = element("input", { type: "checkbox", checked: track.isShown, onchange });
    groups.get(track.group).append(element("label", {}, box, track.title));
  }
  find("#counters .picker").replaceChildren(...groups.values());
}
