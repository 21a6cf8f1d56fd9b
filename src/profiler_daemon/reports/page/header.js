function drawHeader(run) {
  const isAlone = report.runCount === 1;
  const began = run?.startMs && `${new Date(run.startMs).toISOString().slice(0, 19).replace("T", " ")} UTC`;
  const source = [report.files.join(", "), isAlone && run.host, isAlone && run.pid && `pid ${run.pid}`, began];
  find("#source").textContent = source.filter(Boolean).join(" · ");
  const { percentiles, uncountedSteps } = report;
  const names = { p50: "Step p50", p95: "p95", p99: "p99", max: "Max" };
  const figures = [
    report.runCount > 1 && ["Runs", count(report.runCount)],
    [isAlone ? "Steps" : "Steps in all", count(report.stepCount)],
    ...Object.entries(percentiles ?? {}).map(([key, time]) => [names[key], duration(time)]),
    ["Findings", count(report.findingCount)],
  ];
  find("#figures").replaceChildren(...figures.filter(Boolean).map(figure));
  say("#summary", uncountedSteps && `The times leave out ${plural(uncountedSteps, "step")} of warm-up or under a profiler.`);
}
