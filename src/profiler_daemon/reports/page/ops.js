const FIRST_ROWS = 20;
const MORE_ROWS = 200;
const WRITE = {
  count,
  time: duration,
  energy: value => `${value.toFixed(1)} J`,
  ratio: value => value.toFixed(2),
  rate: value => `${(100 * value).toFixed(value < 0.01 ? 2 : 1)}%`,
};

// The reader's choices, which hold for every rank. The column is kept by name, since ranks may have different ones.
const opsView = { sortKey: null, isDescending: true, limit: FIRST_ROWS };
const keyOf = column => `${column.title} ${column.isAllThreads}`;

function drawOps(run) {
  const ops = run?.ops;
  if (!hasBody("#ops", ops)) return;
  const byName = { title: "Op", values: ops.names };
  const columns = [byName, ...ops.columns];
  const filter = find("#ops input");
  const kept = columns.find(column => keyOf(column) === opsView.sortKey);
  let sortBy = kept ?? ops.columns[ops.sortBy] ?? byName;
  let isDescending = kept ? opsView.isDescending : sortBy !== byName;

  // What was not measured comes last in both directions.
  function compare(left, right) {
    const [a, b] = [sortBy.values[left], sortBy.values[right]];
    if (a === null || b === null) return (a === null) - (b === null);
    return ((a > b) - (a < b)) * (isDescending ? -1 : 1);
  }

  function cell(column, row, top, names) {
    const value = column.values[row];
    if (column === byName) return nameCell(value, names);
    if (value === null) return element("td", { className: "missing" }, "not measured");
    const bar = column === sortBy && top ? { className: "sorted", style: `--share: ${(100 * value) / top}%` } : {};
    return element("td", bar, (column.isEstimate ? "~" : "") + WRITE[column.kind](value));
  }

  function fill() {
    const wanted = filter.value.trim().toLowerCase();
    const rows = [...ops.names.keys()].filter(row => ops.names[row].toLowerCase().includes(wanted)).sort(compare);
    const shown = rows.slice(0, opsView.limit);
    const names = shown.map(row => ops.names[row]);
    const top = sortBy === byName ? 0 : largest(sortBy.values);
    headings.forEach((heading, index) => {
      if (columns[index] === sortBy) heading.setAttribute("aria-sort", isDescending ? "descending" : "ascending");
      else heading.removeAttribute("aria-sort");
    });
    find("#ops tbody").replaceChildren(...shown.map(row => element("tr", {}, ...columns.map(column => cell(column, row, top, names)))));
    find("#ops .more").hidden = shown.length === rows.length;
    say(
      "#ops",
      `${count(wanted ? rows.length : shown.length)} of ${plural(ops.count, "op")}${wanted && ` ${rows.length === 1 ? "has" : "have"} that in the name`}.`,
      wanted && shown.length < rows.length && `The first ${count(shown.length)} are shown.`,
      ops.count > ops.names.length &&
        `Of ${count(ops.count)} names, this file holds the ${count(ops.names.length)} nearest the top of some count or time.`,
      "Each is summed over the whole run, and children are included.",
      columns.some(column => column.isEstimate) && "~ marks an estimate.",
    );
  }

  const headings = columns.map(column => {
    const onclick = () => {
      isDescending = column === sortBy ? !isDescending : column !== byName;
      sortBy = column;
      Object.assign(opsView, { sortKey: keyOf(column), isDescending });
      fill();
    };
    const scope = column.isAllThreads && element("small", {}, " (all threads)");
    return element("th", { scope: "col" }, element("button", { onclick }, element("span", {}, column.title), scope));
  });
  find("#ops thead").replaceChildren(element("tr", {}, ...headings));
  filter.oninput = fill;
  find("#ops .more").onclick = () => {
    opsView.limit += MORE_ROWS;
    fill();
    if (find("#ops .more").hidden) find("#ops .scroll").focus();
  };
  find("#ops .on-cpu").textContent = ops.hasOnCpu && run.steps ? onCpuInWords(run) : "";
  fill();
}

// The table and the bars both have an "On CPU", and the two can differ many times over.
function onCpuInWords({ steps: { totals }, device }) {
  const apart = report.parts
    .filter(([name]) => report.runningParts.includes(name) && name in totals)
    .sort(([a], [b]) => totals[b] - totals[a])
    .map(([name, title]) => `${title} (${duration(totals[name])})`);
  return [
    "“On CPU” here is all the time that an op's thread ran.",
    `In the bars it is only the stepping thread's time that no cause claims${device ? " while the GPU is idle" : ""}:`,
    `${duration(totals.on_cpu ?? 0)} in all steps.`,
    apart.length && `They show these apart: ${apart.join(", ")}.`,
  ].filter(Boolean).join(" ");
}
