const FIRST_FINDINGS = 4;
const runOf = id => report.runs.find(run => run.id === id);
const items = lines => lines.map(line => element("li", {}, line));
const titled = lines => lines.map(([title, line]) => element("li", {}, element("b", {}, `${title}: `), line));
let current;

function showRun(run, stepRange = null, timeRange = null) {
  if (run !== current || !run) {
    current = run;
    find("#runs select").value = run?.id;
    drawHeader(run);
    fillPicker(run);
    drawOps(run);
    drawDevice(run);
    fillFlameThreads(run);
    find("#steps .usual").replaceChildren(...titled(run?.usual ?? []));
  }
  find("article.chosen")?.classList.remove("chosen");
  drawSteps(run, stepRange);
  drawCounters(run, timeRange);
}

function drawHeader(run) {
  const isAlone = report.runCount === 1;
  const began = run?.startMs && `${new Date(run.startMs).toISOString().slice(0, 19).replace("T", " ")} UTC`;
  const source = [report.files.join(", "), isAlone && run.host, isAlone && run.pid && `pid ${run.pid}`, began];
  find("#source").textContent = source.filter(Boolean).join(" · ");
  const figures = [
    report.runCount > 1 && ["Runs", count(report.runCount)],
    [isAlone ? "Steps" : "Steps in all", count(report.stepCount)],
    isAlone && run.steps && ["Median step", duration(run.steps.median)],
    isAlone && run.steps && ["Slowest step", duration(largest(run.steps.durs))],
    ["Findings", count(report.findingCount)],
  ];
  find("#figures").replaceChildren(
    ...figures.filter(Boolean).map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value))),
  );
}

// Some usual steps stay in view on both sides, to compare with.
function zoomTo(finding) {
  const run = runOf(finding.run);
  if (!finding.spans.length) return showRun(run);
  const around = (key, least, [low, high]) => {
    const [from, to] = [finding.spans[0][key][0], finding.spans.at(-1)[key][1]];
    const margin = Math.max(least, (to - from) / 4);
    return [Math.max(low, from - margin), Math.min(high, to + margin)];
  };
  const { firsts, lasts, binSize, median, times } = run.steps;
  const [from, to] = around("steps", 3 * binSize, [firsts[0], lasts.at(-1)]);
  showRun(run, [Math.floor(from) - 0.5, Math.ceil(to) + 0.5], around("times", 3 * binSize * median, times));
}

function card(finding) {
  const isPlaced = finding.run !== null;
  const size = element(
    "div", {},
    element("p", { className: "size" }, finding.size),
    finding.size && element("p", { className: "caption" }, finding.within ? `per step, as a part of: ${finding.within}` : "per step"),
    isPlaced && finding.size && element("button", {}, "Show steps"),
  );
  const hit = finding.ops.map(name => element("code", {}, name));
  const account = element(
    "div", {},
    element("h3", {}, finding.title),
    element("p", { className: "headline" }, [finding.where, finding.headline].filter(Boolean).join(" · ")),
    element("ul", {}, ...items(finding.evidence)),
    finding.others.length && element("p", { className: "headline" }, `The rest of these steps' extra time: ${finding.others.join(" · ")}`),
    hit.length && element("p", { className: "hit" }, element("span", { className: "caption" }, "Ops hit"), ...hit),
    finding.places.length && element("p", { className: "hit" }, element("span", { className: "caption" }, "Where"), ...finding.places.map(place => element("code", {}, place))),
  );
  const advice = finding.advice && element("p", { className: "advice" }, element("b", {}, "What to try"), finding.advice);
  const made = coloured(element("article", { className: isPlaced ? "placed" : "" }, size, account, advice), colourOf(finding.cause));
  made.onclick = event => {
    const isSelecting = !getSelection().isCollapsed && event.target.tagName !== "BUTTON";
    if (!isPlaced || isSelecting) return;
    zoomTo(finding);
    made.classList.add("chosen");
    find("#steps").scrollIntoView({ block: "nearest" });
  };
  return made;
}

function drawFindings() {
  const list = find("#findings");
  if (!report.findings.length) {
    const [title, sentence, colour] = report.stepCount
      ? ["Nothing stands out", "What was measured shows no slow steps, and no cause that weighs on all of them.", "#3f9c45"]
      : ["No steps to judge", "Without steps there is nothing to compare.", colourOf("blocked")];
    list.append(coloured(element("article", { className: "plain" }, element("h3", {}, title), element("p", {}, sentence)), colour));
    return;
  }
  const cards = report.findings.map(card);
  const rest = cards.splice(FIRST_FINDINGS);
  const leftOut = report.findingCount - report.findings.length;
  if (leftOut) rest.push(element("p", { className: "caption" }, `--json lists ${plural(leftOut, "smaller finding")} too.`));
  const onclick = event => event.target.replaceWith(...rest);
  list.append(...cards);
  if (rest.length) list.append(element("button", { onclick }, `Show ${plural(report.findingCount - cards.length, "more finding")}`));
}

function drawSelector() {
  const select = find("#runs select");
  find("#runs").hidden = report.runCount < 2;
  select.append(...report.runs.map(run => element("option", { value: run.id }, run.label)));
  select.onchange = () => showRun(runOf(Number(select.value)));
  if (report.runs.length < report.runCount) {
    say("#runs", `This file holds the detail of ${report.runs.length} of ${count(report.runCount)} runs. For another, report on its file alone.`);
  }
}

find("#job").hidden = !report.job.length;
find("#job ul").append(...titled(report.job));
drawFindings();
find("#notes").hidden = !report.notes.length;
find("#notes ul").append(...items(report.notes));
drawSelector();
drawRanks(id => runOf(id) && showRun(runOf(id)));
showRun(runOf(report.firstRun));
find("#steps .reset").onclick = () => showRun(current);
document.addEventListener("click", event => {
  if (!event.target.closest("details")) find("#counters details").open = false;
});
find("main").removeAttribute("aria-busy");
