let cellCursor = null; // The row and column that the arrow keys are on.

// `stepRange` is the stretch that the other charts are zoomed to, if any.
function drawRanks(run, stepRange) {
  const map = report.ranks;
  find("#ranks").hidden = !map;
  if (!map) return;
  const shades = map.ratios ?? map.times;
  const times = shades.flat().filter(time => time !== null).sort((a, b) => a - b);
  const median = times[times.length >> 1] ?? 0;
  // The scale spans at least half the usual time, so that a healthy job's jitter stays pale.
  const top = Math.max(times.at(-1) ?? 1, median * 1.5);
  const [unit, scale] = map.ratios ? ["×", 1] : unitOf(top);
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
  const own = run.steps ? lastAtMost(map.firstRuns, run.id) : -1;
  // Without step numbers of its own, a run's axis says nothing of the columns.
  const isLinked = Boolean(run.steps?.isNumbered);
  const range = isLinked && stepRange ? stepRange.map(place => columnAt(map, place)) : [-0.5, map.columns.length - 0.5];
  const chart = find("#ranks .chart");
  const layout = {
    shapes: own < 0 ? [] : [{ type: "rect", xref: "paper", x0: 0, x1: 1, y0: own - 0.5, y1: own + 0.5, line: { width: 1.5, color: "#1b2430" } }],
    annotations: pointer ? [pointer] : [],
    height: 48 + Math.min(288, Math.max(80, 20 * map.rows.length)),
    xaxis: axis({ ...columnTicks(map, range, chart.clientWidth), range: [...range], fixedrange: !isLinked, title: axisTitle("Step") }),
    yaxis: axis({ ...rowTicks(map, own, run.shortLabel), range: [map.rows.length - 0.5, -0.5], fixedrange: true, automargin: true }),
  };
  draw(chart, [trace], layout, {
    ...zooming(range, dragged => zoomToSteps(dragged.map(place => stepAt(map, place)))),
    plotly_click: ({ points: [{ x, y }] }) => openCell(map, y, x),
  });
  readCellsByKeys(map, Math.max(own, 0), range);
  say(
    "#ranks",
    "Ranks wait for a late one inside collectives, so the late one shows as a dark row.",
    "The outlined row is the one shown below. Click another to open it.",
    map.ratios && "Each job or capture is shaded against its own median.",
    map.runsInCell * map.stepsInCell > 1 &&
      `Each cell shows the slowest of ${plural(map.runsInCell, "run")} × ${plural(map.stepsInCell, "step")}.`,
  );
}

// From a place on the steps' axis to one on the map's, and back.
function columnAt(map, place) {
  const column = Math.max(0, lastAtMost(map.columns, place + 0.5));
  return column - 0.5 + clamp((place + 0.5 - map.columns[column]) / stepsInColumn(map, column), 0, 1);
}

function stepAt(map, place) {
  const column = clamp(Math.round(place), 0, map.columns.length - 1);
  return map.columns[column] - 0.5 + (place + 0.5 - column) * stepsInColumn(map, column);
}

const stepsInColumn = (map, column) => (map.columns[column + 1] ?? map.lastStep + 1) - map.columns[column];

function columnTicks(map, [from, to], width) {
  const every = Math.max(1, Math.ceil((to - from) / clamp(width / 80, 2, 10)));
  const tickvals = [...map.columns.keys()].filter(column => column % every === 0);
  return { tickvals, ticktext: tickvals.map(column => count(map.columns[column])), showgrid: false, ticks: "" };
}

// The open run's row always has its name, and the names next to it make room.
function rowTicks(map, own, name) {
  const every = Math.ceil(map.rows.length / 16);
  const tickvals = [...map.rows.keys()].filter(row => row === own || (row % every === 0 && (own < 0 || Math.abs(row - own) >= every)));
  const ticktext = tickvals.map(row => (row === own ? `<b>${plain(name)}</b>` : plain(map.rows[row])));
  return { tickvals, ticktext, showgrid: false, ticks: "" };
}

function openCell(map, row, column) {
  const id = map.runs[row][column];
  const isMissing = id >= 0 && !runOf(id);
  find("#ranks .readout").textContent = isMissing ? `This file has no detail of ${map.labels[id]}. Report on its file alone.` : "";
  if (runOf(id) && runOf(id) !== current) showRun(runOf(id));
}

function readCellsByKeys(map, ownRow, [from, to]) {
  const chart = find("#ranks .chart");
  function move(down, right) {
    const [lastRow, lastColumn] = cellCursor ?? [ownRow, -1];
    const row = clamp(lastRow + down, 0, map.rows.length - 1);
    const column = clamp(lastColumn + right, Math.floor(from + 0.5), Math.ceil(to - 0.5));
    cellCursor = [row, column];
    const time = map.times[row][column];
    find("#ranks .readout").textContent = time === null
      ? `${map.rows[row]} has no step ${map.columns[column]}`
      : `${map.labels[map.runs[row][column]]}, step ${map.steps[row][column]}: ${duration(time)}`;
    Plotly.Fx.hover(chart, { xval: column, yval: row });
  }
  onKeys(chart, {
    ...movingKeys(by => move(0, by)), ...zoomingKeys(),
    ArrowUp: () => move(-1, 0), ArrowDown: () => move(1, 0), Enter: () => cellCursor && openCell(map, ...cellCursor),
  });
  chart.onblur = () => Plotly.Fx.unhover(chart);
}
