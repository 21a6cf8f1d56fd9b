const FLAME_ROW = 18;
const NARROWEST = 0.002;

// The samples under each node of the tree, for the chosen thread, kind of time and steps.
function flameTotals(flame, range) {
  const [thread, kind] = ["thread", "kind"].map(name => find(`#flame .${name}`).value);
  const totals = new Array(flame.nodes.length).fill(0);
  for (const [owner, step, node, waits, samples] of flame.cells) {
    const isShown = !range || (step > range[0] && step < range[1]);
    if (owner === Number(thread) && isShown && (kind === "all" || waits === Number(kind))) totals[node] += samples;
  }
  for (let node = totals.length - 1; node >= 0; node--) {
    if (flame.nodes[node][0] >= 0) totals[flame.nodes[node][0]] += totals[node];
  }
  return totals;
}

function fillFlameThreads(run) {
  find("#flame").hidden = !run?.flame;
  find("#flame .thread").replaceChildren(...(run?.flame?.threads ?? []).map((name, value) => element("option", { value }, name)));
}

function drawFlame(run, range, focus = -1) {
  const flame = run?.flame;
  if (!flame) return;
  const totals = flameTotals(flame, range);
  const children = Map.groupBy([...totals.keys()].filter(node => totals[node]), node => flame.nodes[node][0]);
  const roots = focus < 0 ? children.get(-1) ?? [] : [focus];
  const sum = nodes => nodes.reduce((whole, node) => whole + totals[node], 0);
  const [shown, all] = [sum(roots), sum(children.get(-1) ?? [])];
  const boxes = [];
  let deepest = 0;
  function place(nodes, left, depth) {
    for (const node of nodes.toSorted((a, b) => totals[b] - totals[a])) {
      const width = totals[node] / shown;
      if (width < NARROWEST) break;
      const [name, file, isOwn] = flame.functions[flame.nodes[node][1]];
      boxes.push(element("button", {
        className: isOwn ? "own" : "",
        title: `${name} (${file})\n${percent(totals[node] / all)}, about ${duration(totals[node] * flame.interval)}`,
        style: `left: ${100 * left}%; width: ${100 * width}%; top: ${depth * FLAME_ROW}px`,
        onclick: () => drawFlame(run, range, node === focus ? -1 : node),
      }, name));
      deepest = Math.max(deepest, depth);
      place(children.get(node) ?? [], left, depth + 1);
      left += width;
    }
  }
  place(roots, 0, 0);
  find("#flame .boxes").style.height = `${(deepest + 1) * FLAME_ROW}px`;
  find("#flame .boxes").replaceChildren(...boxes);
  for (const select of document.querySelectorAll("#flame select")) select.onchange = () => drawFlame(run, range);
  say(
    "#flame",
    `${plural(all, "sample")} in ${range ? "the steps shown above" : "all steps"}.`,
    flame.leftOut && `${count(flame.leftOut)} of rare stacks did not fit in this file.`,
    "Your own code is orange. Click a function to zoom, and again to go back.",
  );
}
