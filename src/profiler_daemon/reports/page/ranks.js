function drawRanks(choose) {
  const map = report.ranks;
  find("#ranks").hidden = !map;
  if (!map) return;
  const shades = map.ratios ?? map.times;
  const times = shades.flat().filter(time => time !== null).sort((a, b) => a - b);
  const median = times[times.length >> 1] ?? 0;
  // The scale spans at least half the usual time, so that a healthy job's jitter stays pale.
  const top = Math.max(times.at(-1) ?? 1, median * 1.5);
  const [unit, scale] = map.ratios ? ["×", 1] : unitOf(top);
  const ticks = (labels, most) => {
    const tickvals = [...labels.keys()].filter(index => index % Math.ceil(labels.length / most) === 0);
    return { tickvals, ticktext: tickvals.map(index => plain(String(labels[index]))), showgrid: false, ticks: "", fixedrange: true };
  };
  const describe = (time, row, column) =>
    time === null ? "" : `<b>${plain(map.labels[map.runs[row][column]])}</b><br>Step ${map.steps[row][column]}: ${duration(time)}`;
  const trace = {
    type: "heatmap",
    z: shades.map(row => row.map(time => (time === null ? null : time / scale))),
    text: map.times.map((cells, row) => cells.map((time, column) => describe(time, row, column))),
    hoverinfo: "text", hoverongaps: false,
    zmin: (times[0] ?? 0) / scale, zmax: top / scale,
    colorscale: [[0, "#e9eff7"], [0.3, "#c9d9ea"], [0.65, "#eea45c"], [1, "#b4400f"]],
    xgap: map.columns.length <= 80 ? 1 : 0, ygap: map.rows.length <= 32 ? 1 : 0,
    colorbar: { thickness: 10, outlinewidth: 0, ticksuffix: ` ${unit}`, ypad: 0 },
  };
  // Among thousands of ranks, one dark cell is a few pixels.
  const row = shades.findIndex(cells => cells.includes(top));
  const column = shades[row]?.indexOf(top);
  const pointer = row >= 0 && map.rows.length > 32 && {
    x: column, y: row, text: plain(map.labels[map.runs[row][column]]), font: { color: "#1b2430", size: 12 },
    ay: row < map.rows.length / 2 ? 24 : -24, ax: column < map.columns.length / 2 ? 70 : -70,
    arrowhead: 0, arrowwidth: 1, arrowcolor: "#5c6878", standoff: 4, bgcolor: "#fff",
  };
  const layout = {
    annotations: pointer ? [pointer] : [],
    height: 48 + Math.min(288, Math.max(80, 20 * map.rows.length)),
    xaxis: axis({ ...ticks(map.columns, 10), title: axisTitle("Step") }),
    yaxis: axis({ ...ticks(map.rows, 16), autorange: "reversed", automargin: true }),
  };
  draw(find("#ranks .chart"), [trace], layout, { plotly_click: ({ points: [{ x, y }] }) => choose(map.runs[y][x]) });
  say(
    "#ranks",
    "Ranks wait for a late one inside collectives, so the late one shows as a dark row.",
    map.ratios && "Each job or capture is shaded against its own median.",
    map.runsInCell * map.stepsInCell > 1 &&
      `Each cell shows the slowest of ${plural(map.runsInCell, "run")} × ${plural(map.stepsInCell, "step")}.`,
  );
}
