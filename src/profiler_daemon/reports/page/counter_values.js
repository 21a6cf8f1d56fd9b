// The counters' values at the pointer, or at a cursor that the arrow keys move.
// Plotly's own labels are of the nearest sample, which is the next one for half of the time.

const CURSOR_PLACES = 100;
const THREE_DIGITS = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });
let timeCursor = null;

function valueInWords(track, time) {
  const value = time <= track.end ? track.values[lastAtMost(track.times, time)] ?? null : null;
  if (value === null) return "no value";
  return Math.abs(value) >= 100 ? count(value) : THREE_DIGITS.format(value);
}

function momentInWords(steps, time, times) {
  const row = steps ? lastAtMost(steps.starts, time) : -1;
  return timeInWords(time, times) + (row >= 0 && time <= steps.ends[row] ? `, ${stepsInWords(steps, row, row)}` : "");
}

function readCounters(run, tracks, times) {
  const [chart, layer, readout] = ["chart", "values", "readout"].map(name => find(`#counters .${name}`));
  const [from, to] = times;

  function show(time) {
    timeCursor = time !== null && time >= from && time <= to ? time : null;
    if (timeCursor === null) return layer.replaceChildren();
    const label = (top, words) => element("output", { style: `top: ${top}px` }, words);
    layer.replaceChildren(element(
      "div", { className: time > (from + to) / 2 ? "cursor late" : "cursor", style: leftOf(time, times) },
      label(-4, momentInWords(run.steps, time, times)),
      ...tracks.map((track, index) => label(trackTop(index) + 12, valueInWords(track, time))),
    ));
  }

  // Only the keys fill the readout, since a screen reader speaks each change of it.
  function move(by) {
    show(clamp(timeCursor === null && Number.isFinite(by) ? from : (timeCursor ?? from) + (by * (to - from)) / CURSOR_PLACES, from, to));
    const values = tracks.map(track => `${track.title}: ${valueInWords(track, timeCursor)}`);
    readout.textContent = [momentInWords(run.steps, timeCursor, times), ...values].join(" · ");
  }

  chart.onpointermove = chart.onpointerdown = event => {
    const { left, width } = layer.getBoundingClientRect();
    show(from + ((to - from) * (event.clientX - left)) / width);
  };
  chart.onpointerleave = event => event.pointerType === "mouse" && show(null);
  chart.onblur = () => show(null);
  onKeys(chart, { ...movingKeys(move), ...zoomingKeys(() => timeCursor) });
  show(document.activeElement === chart ? timeCursor : null);
  if (timeCursor === null) readout.textContent = "";
}
