let flameRoot = -1; // The node that is zoomed to.

// The samples under each node of the tree, for the chosen thread, kind of time and steps.
function flameTotals(flame, range) {
  const [thread, kind] = ["thread", "kind"].map(name => find(`#flame .${name}`).value);
  const totals = new Array(flame.nodes.length).fill(0);
  for (const [owner, first, last, node, waits, samples] of flame.cells) {
    const isShown = !range || (last + 0.5 > range[0] && first - 0.5 < range[1]);
    if (owner === Number(thread) && isShown && (kind === "all" || waits === Number(kind))) totals[node] += samples;
  }
  for (let node = totals.length - 1; node >= 0; node--) {
    if (flame.nodes[node][0] >= 0) totals[flame.nodes[node][0]] += totals[node];
  }
  return totals;
}

function fillFlameThreads(run) {
  flameRoot = -1;
  find("#flame").hidden = !run?.flame;
  find("#flame .thread").replaceChildren(...(run?.flame?.threads ?? []).map((name, value) => element("option", { value }, name)));
}

function drawFlame(run, range, root = -1) {
  const flame = run?.flame;
  if (!flame) return;
  flameRoot = root;
  const totals = flameTotals(flame, range);
  const parents = flame.nodes.map(([parent]) => parent);
  const all = totals.reduce((whole, samples, node) => whole + (parents[node] < 0 ? samples : 0), 0);
  function describe(node) {
    const [name, file, isOwn] = flame.functions[flame.nodes[node][1]];
    const title = `${name} (${file}): ${percent(totals[node] / all)}, about ${duration(totals[node] * flame.interval)}`;
    return { name, title, className: isOwn ? "own" : "" };
  }
  function zoom(next, focused) {
    focusBox(drawFlame(run, range, next), focused);
    drawViewBar();
  }
  say(
    "#flame",
    `${plural(all, "sample")} in ${range ? "the steps shown above" : "all steps"}.`,
    range && flame.binSize > 1 && `Stacks are kept for ${count(flame.binSize)} steps at a time, so some are of steps nearby.`,
    flame.leftOut && `${count(flame.leftOut)} of rare stacks did not fit in this file.`,
    "Your own code is orange. Click a function to zoom, and again to go back. The arrow keys move between functions.",
  );
  return drawBoxes({ parents, sizes: totals, root, describe, zoom });
}
