function drawDevice(run) {
  const device = run?.device;
  find("#device").hidden = !device;
  if (!device) return;
  const titles = new Map(report.parts);
  const figures = [["Busy", device.busy], device.exposed !== null && ["Exposed collectives", device.exposed]];
  find("#device dl").replaceChildren(...figures.filter(Boolean).map(([name, share]) => figure([name, percent(share)])));
  find("#device .legend").replaceChildren(
    element("b", {}, "Idle time by reason"),
    ...device.idle.map(([name, share]) => legendEntry(name, `${titles.get(name) ?? name} ${percent(share)}`)),
  );
  const tables = [
    [["Kernel", "Calls a step", "Time a step", "Launched by"], device.kernels],
    [["Copy", "Calls a step", "Time a step", "Bandwidth"], device.copies],
  ];
  find("#device .tables").replaceChildren(...tables.filter(([, rows]) => rows.length).map(deviceTable));
}

function deviceTable([headings, rows]) {
  const [names, lasts] = [0, 3].map(column => rows.map(row => row[column]));
  const table = element(
    "table", {},
    element("thead", {}, element("tr", {}, ...headings.map(heading => element("th", { scope: "col" }, heading)))),
    element("tbody", {}, ...rows.map(([name, calls, time, last]) => element(
      "tr", {}, nameCell(name, names), element("td", {}, calls), element("td", {}, duration(time)), nameCell(last, lasts),
    ))),
  );
  return element("div", { className: "scroll", tabIndex: 0, role: "region", ariaLabel: `${headings[0]} table` }, table);
}

// The bars of the steps' chart, each scaled to its whole step, on the same axis.
function drawDeviceStrip(run, bars, traces, { xaxis, shapes }) {
  if (!run.device) return;
  const whole = traces.at(-1).y;
  const scaled = traces.map(trace => ({ ...trace, y: trace.y.map((value, bar) => (whole[bar] ? value / whole[bar] : 0)) }));
  const layout = {
    height: 120, barmode: "stack", hovermode: "x", ...structuredClone({ xaxis, shapes }),
    yaxis: axis({ fixedrange: true, range: [0, 1], tickformat: ".0%", tickvals: [0, 0.5, 1] }),
  };
  draw(find("#device .chart"), scaled, layout, zooming(xaxis.range, zoomToSteps));
  readBarsByKeys("#device", run.steps, bars);
}
