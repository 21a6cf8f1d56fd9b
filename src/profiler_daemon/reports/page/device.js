const percent = share => `${(100 * share).toFixed(share > 0 && share < 0.01 ? 1 : 0)}%`;

function drawDevice(run) {
  const device = run?.device;
  find("#device").hidden = !device;
  if (!device) return;
  const titles = new Map(report.parts);
  const figures = [["Busy", device.busy], device.exposed !== null && ["Exposed collectives", device.exposed]];
  find("#device dl").replaceChildren(
    ...figures.filter(Boolean).map(([name, share]) => element("div", {}, element("dt", {}, name), element("dd", {}, percent(share)))),
  );
  find("#device .legend").replaceChildren(
    element("b", {}, "Idle time by reason"),
    ...device.idle.map(([name, share]) => coloured(element("li", {}, `${titles.get(name) ?? name} ${percent(share)}`), colourOf(name))),
  );
  const table = (headings, rows) => rows.length && element(
    "table", {},
    element("thead", {}, element("tr", {}, ...headings.map(heading => element("th", { scope: "col" }, heading)))),
    element("tbody", {}, ...rows.map(([name, calls, time, last]) => element(
      "tr", {}, element("td", { title: name }, name), ...[calls, duration(time), last].map(cell => element("td", {}, cell)),
    ))),
  );
  find("#device .scroll").replaceChildren(...[
    table(["Kernel", "Calls a step", "Time a step", "Launched by"], device.kernels),
    table(["Copy", "Calls a step", "Time a step", "Bandwidth"], device.copies),
  ].filter(Boolean));
}

// The bars of the steps' chart, each scaled to its whole step, on the same axis.
function drawDeviceStrip(run, traces, xaxis) {
  if (!run.device) return;
  const whole = traces.at(-1).y;
  const scaled = traces.map(trace => ({ ...trace, y: trace.y.map((value, bar) => (whole[bar] ? value / whole[bar] : 0)) }));
  const layout = {
    height: 120, barmode: "stack", hovermode: "x", xaxis: { ...xaxis, range: [...xaxis.range] },
    yaxis: axis({ fixedrange: true, range: [0, 1], tickformat: ".0%", tickvals: [0, 0.5, 1] }),
  };
  draw(find("#device .chart"), scaled, layout, zooming(next => drawSteps(run, next)));
}
