// What the page shows. Only the functions of this file change it, and each then redraws every chart.
let current; // The run.
let zoomed = null; // A stretch, or null for the whole run.
let chosen = null; // A finding.

const USUAL_ROWS_AROUND = 3;
const runOf = id => report.runs.find(run => run.id === id);
const shownStretch = () => zoomed ?? wholeStretch(current);

function showRun(run) {
  const stepRange = current?.steps?.isNumbered && run?.steps?.isNumbered && zoomed?.steps;
  openRun(run);
  if (chosen && !marksOf(run, chosen)) chosen = null;
  zoomTo(stepRange && rowsWithin(run.steps, stepRange).length ? stretchOfSteps(run, stepRange) : null);
}

function openRun(run) {
  current = run;
  find("#runs select").value = run?.id;
  for (const name of document.querySelectorAll(".whose")) name.textContent = report.runCount > 1 ? run.label : "";
  find("#steps .usual").replaceChildren(...titled(run?.usual ?? []));
  drawHeader(run);
  fillPicker(run);
  drawOps(run);
  drawDevice(run);
  fillFlameThreads(run);
}

// Some usual steps stay in view on both sides, to compare with.
function showFinding(finding) {
  if (!marksOf(current, finding)) openRun(runOf(finding.run));
  chosen = finding;
  const marks = marksOf(current, finding);
  if (!marks) return zoomTo(null);
  const { steps } = current;
  const [from, to] = stretchOfRows(steps, marks[0][0], marks.at(-1)[1]).steps;
  const margin = Math.max(USUAL_ROWS_AROUND * steps.binSize, (to - from) / 4);
  const rows = rowsWithin(steps, [from - margin, to + margin]);
  zoomTo(stretchOfRows(steps, rows[0], rows.at(-1)));
}

function showAll() {
  chosen = null;
  zoomTo(null);
}

function zoomTo(stretch) {
  zoomed = stretch && (stretch.times[0] > current.times[0] || stretch.times[1] < current.times[1] - 1) ? stretch : null;
  drawCharts();
}

const zoomToSteps = range => zoomTo(stretchOfSteps(current, range));
const zoomToTimes = range => zoomTo(stretchOfTimes(current, range));

// A factor below 1 zooms in. The time `around` keeps its place on the screen.
function zoomBy(factor, around) {
  const [from, to] = shownStretch().times;
  const fixed = around ?? (from + to) / 2;
  zoomToTimes([from, to].map(time => fixed + (time - fixed) * factor));
}

function panBy(share) {
  const [from, to] = shownStretch().times;
  zoomToTimes([from, to].map(time => time + share * (to - from)));
}

function drawCharts() {
  drawRanks(current, zoomed?.steps);
  drawSteps(current, zoomed?.steps);
  drawCounters(current);
  drawViewBar();
  markChosenCard();
}

// The listeners of a chart whose horizontal axis, which now has this range, can be dragged over or dragged along.
// Plotly's own limits would narrow a range that is dragged against them, so `zoom` moves it back instead.
const zooming = ([from, to], zoom) => ({
  plotly_relayout: ({ "xaxis.range[0]": low, "xaxis.range[1]": high }) => {
    if (low !== undefined || high !== undefined) zoom([low ?? from, high ?? to].sort((a, b) => a - b));
  },
});

// Plotly times its own double clicks, and so misses those of a slow hand or a busy page. It also covers the page
// while a button is down, so that a chart gets no dblclick event.
function resetOnDoubleClick() {
  addEventListener("mousedown", event => {
    if (event.detail === 2 && event.target.closest(".chart")) addEventListener("mouseup", showAll, { once: true });
  }, true);
}
