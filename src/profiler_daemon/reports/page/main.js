find("#job").hidden = !report.job.length;
find("#job ul").append(...titled(report.job));
drawFindings();
drawNotes();
setUpViewBar();
setUpPicker();
keepFocusInView();
resetOnDoubleClick();
showRun(runOf(report.firstRun));
// How many step numbers fit over the counters depends on the width.
addEventListener("resize", () => drawCounters(current));
find("main").removeAttribute("aria-busy");
