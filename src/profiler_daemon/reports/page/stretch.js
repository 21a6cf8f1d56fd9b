// A stretch is what the charts show: `steps`, a range of the steps' axis, and `times`, the same range in microseconds.
// On that axis step n reaches from n - 0.5 to n + 0.5. A row is one of the embedded bins of steps.

const SHORTEST_US = 10;

// The last index whose value is at most `wanted`, or -1.
function lastAtMost(values, wanted) {
  let [low, high] = [-1, values.length - 1];
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (values[middle] <= wanted) low = middle;
    else high = middle - 1;
  }
  return low;
}

function wholeStretch(run) {
  return { steps: run.steps && stretchOfRows(run.steps, 0, run.steps.durs.length - 1).steps, times: run.times };
}

function stretchOfRows(steps, first, last) {
  const start = steps.starts[first];
  return { steps: [steps.firsts[first] - 0.5, steps.lasts[last] + 0.5], times: [start, Math.max(steps.ends[last], start + 1)] };
}

// Moves a range back within its limits, and keeps its width where that fits.
function within([from, to], [low, high]) {
  const width = Math.min(to - from, high - low);
  const start = clamp(from, low, high - width);
  return [start, start + width];
}

// The whole rows whose middles are in the range, or else the nearest one.
function stretchOfSteps(run, range) {
  const { steps } = run;
  const [from, to] = within(range, wholeStretch(run).steps);
  const middles = steps.firsts.map((first, row) => (first + steps.lasts[row]) / 2);
  const [first, last] = [lastAtMost(middles, from) + 1, lastAtMost(middles, to)];
  const nearest = Math.max(0, lastAtMost(steps.firsts, (from + to) / 2 + 0.5));
  return first <= last ? stretchOfRows(steps, first, last) : stretchOfRows(steps, nearest, nearest);
}

// It may begin and end inside a step.
function stretchOfTimes(run, [from, to]) {
  const times = within([from, Math.max(to, from + SHORTEST_US)], run.times);
  if (!run.steps) return { steps: null, times };
  const [first, last] = times.map(time => placeAt(run.steps, time));
  // Time between two steps has no width on their axis, so the step before it is shown.
  return { steps: [last - first > 1e-9 ? first : last - 1, last], times };
}

function placeAt(steps, time) {
  const row = Math.max(0, lastAtMost(steps.starts, time));
  const share = clamp((time - steps.starts[row]) / (steps.ends[row] - steps.starts[row] || 1), 0, 1);
  return steps.firsts[row] - 0.5 + share * (steps.lasts[row] - steps.firsts[row] + 1);
}

function rowsWithin(steps, [from, to]) {
  return [...steps.durs.keys()].filter(row => steps.lasts[row] + 0.5 > from && steps.firsts[row] - 0.5 < to);
}

// Where numbers repeat, the axis only counts the steps.
const numberOf = (steps, row, ends = steps.firsts) => (steps.isNumbered ? ends[row] : steps.numbers[row]);

function stepsInWords(steps, first, last) {
  const [from, to] = [numberOf(steps, first), numberOf(steps, last, steps.lasts)];
  return steps.firsts[first] === steps.lasts[last] ? `step ${count(from)}` : `steps ${count(from)} to ${count(to)}`;
}

// With enough decimals to tell apart a hundredth of the range.
function timeInWords(us, [from, to]) {
  const decimals = clamp(Math.ceil(-Math.log10((to - from) / 1e8)), 0, 6);
  return `${(us / 1e6).toLocaleString("en-US", { minimumFractionDigits: decimals, maximumFractionDigits: decimals })} s`;
}
