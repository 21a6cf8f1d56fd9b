const FIRST_ROWS = 20;
const MORE_ROWS = 200;
const WRITE = {
  count,
  time: duration,
  energy: value => `${value.toFixed(1)} J`,
  ratio: value => value.toFixed(2),
  rate: value => `${(100 * value).toFixed(value < 0.01 ? 2 : 1)}%`,
};

function drawOps(run) {
  const ops = run?.ops;
  if (!hasBody("#ops", ops)) return;
  const byName = { title: "Op", values: ops.names };
  const columns = [byName, ...ops.columns];
  const filter = find("#ops input");
  let sortBy = ops.columns[ops.sortBy] ?? byName;
  let isDescending = sortBy !== byName;
  let limit = FIRST_ROWS;

  // What was not measured comes last in both directions.
  function compare(left, right) {
    const [a, b] = [sortBy.values[left], sortBy.values[right]];
    if (a === null || b === null) return (a === null) - (b === null);
    return ((a > b) - (a < b)) * (isDescending ? -1 : 1);
  }

  function cell(column, row, top) {
    const value = column.values[row];
    if (column === byName) return element("td", { title: value }, value);
    if (value === null) return element("td", { className: "missing" }, "not measured");
    const bar = column === sortBy && top ? { className: "sorted", style: `--share: ${(100 * value) / top}%` } : {};
    return element("td", bar, (column.isEstimate ? "~" : "") + WRITE[column.kind](value));
  }

  function fill() {
    const wanted = filter.value.toLowerCase();
    const rows = [...ops.names.keys()].filter(row => ops.names[row].toLowerCase().includes(wanted)).sort(compare);
    const shown = rows.slice(0, limit);
    const top = sortBy === byName ? 0 : largest(sortBy.values);
    headings.forEach((heading, index) => {
      if (columns[index] === sortBy) heading.setAttribute("aria-sort", isDescending ? "descending" : "ascending");
      else heading.removeAttribute("aria-sort");
    });
    find("#ops tbody").replaceChildren(...shown.map(row => element("tr", {}, ...columns.map(column => cell(column, row, top)))));
    find("#ops .more").hidden = shown.length === rows.length;
    say(
      "#ops",
      rows.length ? `${count(shown.length)} of ${plural(rows.length, "op")}.` : "No op has that in its name.",
      ops.count > ops.names.length &&
        `Of ${count(ops.count)} names, this file holds the ${count(ops.names.length)} nearest the top of some count or time.`,
      "Children are included.",
      columns.some(column => column.isEstimate) && "~ marks an estimate.",
    );
  }

  const headings = columns.map(column => {
    const onclick = () => {
      isDescending = column === sortBy ? !isDescending : column !== byName;
      sortBy = column;
      fill();
    };
    const scope = column.isAllThreads && element("small", {}, " (all threads)");
    return element("th", { scope: "col" }, element("button", { onclick }, element("span", {}, column.title), scope));
  });
  find("#ops thead").replaceChildren(element("tr", {}, ...headings));
  filter.oninput = fill;
  find("#ops .more").onclick = () => {
    limit += MORE_ROWS;
    fill();
  };
  fill();
}
