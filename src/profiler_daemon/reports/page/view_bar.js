// The bar that stays at the top of the window: the run, the stretch that is shown, and the buttons that zoom.

function setUpViewBar() {
  const select = find("#runs select");
  find("#runs").hidden = report.runCount < 2;
  select.append(...report.runs.map(run => element("option", { value: run.id }, run.label)));
  select.onchange = () => showRun(runOf(Number(select.value)));
  find("#view .reset").onclick = showAll;
  find("#view .in").onclick = () => zoomBy(0.5);
  find("#view .out").onclick = () => zoomBy(2);
  find("#left-out").hidden = report.runs.length === report.runCount;
  say("#left-out", `This file holds the detail of ${report.runs.length} of ${count(report.runCount)} runs. For another, report on its file alone.`);
}

function drawViewBar() {
  const hasCharts = Boolean(current?.steps || current?.counters.tracks.length);
  find("#view .zoom").hidden = !hasCharts;
  find("#view .stretch").textContent = hasCharts ? stretchInWords() : "";
  const reset = find("#view .reset");
  const isWhole = !zoomed && !chosen && flameRoot < 0;
  if (isWhole && document.activeElement === reset) find("#view .in").focus();
  reset.hidden = isWhole;
}

function stretchInWords() {
  const { steps, times } = shownStretch();
  const rows = steps ? rowsWithin(current.steps, steps) : [];
  const span = times.map(time => timeInWords(time, times)).join(" to ");
  return `${zoomed ? "Zoomed to" : "All:"} ${rows.length ? `${stepsInWords(current.steps, rows[0], rows.at(-1))}, ` : ""}${span}`;
}
