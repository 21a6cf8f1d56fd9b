const FLAME_ROW = 18;
const NARROWEST = 0.002;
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
  const children = Map.groupBy([...totals.keys()].filter(node => totals[node]), node => flame.nodes[node][0]);
  const roots = root < 0 ? children.get(-1) ?? [] : [root];
  const sum = nodes => nodes.reduce((whole, node) => whole + totals[node], 0);
  const [shown, all] = [sum(roots), sum(children.get(-1) ?? [])];
  const boxes = new Map(); // By node.
  let deepest = 0;
  function zoom(next, focused) {
    const drawn = drawFlame(run, range, next);
    if (focused !== undefined) (drawn.get(focused) ?? [...drawn.values()][0])?.focus();
    drawViewBar();
  }
  function place(nodes, left, depth) {
    for (const node of nodes.toSorted((a, b) => totals[b] - totals[a])) {
      const width = totals[node] / shown;
      if (width < NARROWEST) break;
      const [name, file, isOwn] = flame.functions[flame.nodes[node][1]];
      const title = `${name} (${file}): ${percent(totals[node] / all)}, about ${duration(totals[node] * flame.interval)}`;
      const describe = () => (find("#flame .readout").textContent = title);
      boxes.set(node, element("button", {
        className: isOwn ? "own" : "", title, tabIndex: boxes.size ? -1 : 0,
        style: `left: ${100 * left}%; width: ${100 * width}%; top: ${depth * FLAME_ROW}px`,
        onfocus: describe, onpointerenter: describe, onclick: () => zoom(node === root ? -1 : node, node),
      }, name));
      deepest = Math.max(deepest, depth);
      place(children.get(node) ?? [], left, depth + 1);
      left += width;
    }
  }
  place(roots, 0, 0);
  find("#flame .boxes").style.height = `${(deepest + 1) * FLAME_ROW}px`;
  find("#flame .boxes").replaceChildren(...boxes.values());
  find("#flame .readout").textContent = "";
  onKeys(find("#flame .boxes"), { ...flameKeys([...boxes.values()]), Escape: () => zoom(-1, root) });
  for (const select of document.querySelectorAll("#flame select")) select.onchange = () => zoom(-1);
  say(
    "#flame",
    `${plural(all, "sample")} in ${range ? "the steps shown above" : "all steps"}.`,
    range && flame.binSize > 1 && `Stacks are kept for ${count(flame.binSize)} steps at a time, so some are of steps nearby.`,
    flame.leftOut && `${count(flame.leftOut)} of rare stacks did not fit in this file.`,
    "Your own code is orange. Click a function to zoom, and again to go back. The arrow keys move between functions.",
  );
  return boxes;
}

// The graph is one stop for Tab. `boxes` has each function before those that it calls.
function flameKeys(boxes) {
  const at = () => boxes.indexOf(document.activeElement);
  const move = by => boxes[clamp(at() + by, 0, boxes.length - 1)].focus();
  const sideways = by => {
    const row = boxes.filter(box => box.style.top === document.activeElement.style.top);
    row[row.indexOf(document.activeElement) + by]?.focus();
  };
  const toCaller = () => boxes.slice(0, at()).findLast(box => box.offsetTop < document.activeElement.offsetTop)?.focus();
  return { ...movingKeys(move), ArrowLeft: () => sideways(-1), ArrowRight: () => sideways(1), ArrowDown: () => move(1), ArrowUp: toCaller };
}
