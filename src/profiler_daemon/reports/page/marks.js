// Which steps are marked on the charts. They are those of one finding at a time, so that colours never blend.

// Each mark is a first and a last row. It is undefined if the finding is about no step of this run.
const marksOf = (run, finding) => run?.steps?.marks[report.findings.indexOf(finding)];

// Until one is chosen, it is the largest that is about only some steps.
const markedFinding = run => chosen ?? report.findings.find(finding => !finding.isEveryStep && marksOf(run, finding));

// For each bar, whether it holds a step of the marked finding.
function markedBars(run, bars) {
  const marks = marksOf(run, markedFinding(run)) ?? [];
  const firsts = marks.map(([first]) => first);
  return bars.map(bar => marks[lastAtMost(firsts, bar.lastRow)]?.[1] >= bar.firstRow);
}

// Shapes behind the marked bars. `place` gives the two ends of a stretch on the chart's axis.
function bands(run, bars, place) {
  const isMarked = markedBars(run, bars);
  const firsts = bars.filter((_, at) => isMarked[at] && !isMarked[at - 1]);
  const lasts = bars.filter((_, at) => isMarked[at] && !isMarked[at + 1]);
  return firsts.map((first, at) => {
    const [x0, x1] = place(stretchOfRows(run.steps, first.firstRow, lasts[at].lastRow));
    return {
      type: "rect", layer: "below", xref: "x", yref: "paper", x0, x1, y0: 0, y1: 1,
      fillcolor: colourOf(markedFinding(run).cause), opacity: 0.14, line: { width: 0 },
    };
  });
}

function nameMarkedFinding(run) {
  const finding = markedFinding(run);
  const line = find("#steps .marked");
  line.hidden = !marksOf(run, finding);
  if (!line.hidden) coloured(line, colourOf(finding.cause)).replaceChildren("Shaded: the steps of ", element("b", {}, ...withCode(finding.title)));
}
