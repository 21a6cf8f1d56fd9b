const FIRST_FINDINGS = 4;
const cards = new Map(); // By finding.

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
    element("h3", {}, ...withCode(finding.title)),
    element("p", { className: "headline" }, [finding.where, finding.headline].filter(Boolean).join(" · ")),
    element("ul", {}, ...items(finding.evidence)),
    finding.others.length && element("p", { className: "headline" }, `The rest of these steps' extra time: ${finding.others.join(" · ")}`),
    hit.length && element("p", { className: "hit" }, element("span", { className: "caption" }, "Ops hit"), ...hit),
    finding.places.length && element("p", { className: "hit" }, element("span", { className: "caption" }, "Where"), ...finding.places.map(place => element("code", {}, place))),
  );
  const advice = finding.advice && element("p", { className: "advice" }, element("b", {}, "What to try"), ...withCode(finding.advice));
  const made = coloured(element("article", { className: isPlaced ? "placed" : "" }, size, account, advice), colourOf(finding.cause));
  made.onclick = event => {
    const isSelecting = !getSelection().isCollapsed && event.target.tagName !== "BUTTON";
    if (!isPlaced || isSelecting) return;
    showFinding(finding);
    // The focus goes along, or it would be left outside the window.
    find("#steps .chart").focus({ preventScroll: true });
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
  for (const finding of report.findings) cards.set(finding, card(finding));
  const first = [...cards.values()];
  const rest = first.splice(FIRST_FINDINGS);
  const leftOut = report.findingCount - report.findings.length;
  if (leftOut) rest.push(element("p", { className: "caption" }, element("code", {}, "--json"), ` lists ${plural(leftOut, "smaller finding")} too.`));
  const onclick = event => {
    event.target.replaceWith(...rest);
    Object.assign(rest[0], { tabIndex: -1 }).focus();
  };
  list.append(...first);
  if (rest.length) list.append(element("button", { onclick }, `Show ${plural(report.findingCount - first.length, "more finding")}`));
}

function markChosenCard() {
  for (const [finding, made] of cards) {
    made.classList.toggle("chosen", finding === chosen);
    made.querySelector("button")?.setAttribute("aria-pressed", finding === chosen);
  }
}
