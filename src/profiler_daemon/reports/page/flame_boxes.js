const FLAME_ROW = 18;
const NARROWEST = 0.002;

// Draws a tree as a flame graph, from `root` or from the top if that is -1. `sizes` has each node's, children included.
// `describe` gives a node's name and its button's properties. `zoom` is given the next root, and the node to focus.
function drawBoxes({ parents, sizes, root, describe, zoom }) {
  const children = Map.groupBy([...sizes.keys()].filter(node => sizes[node]), node => parents[node]);
  const roots = root < 0 ? children.get(-1) ?? [] : [root];
  const shown = roots.reduce((whole, node) => whole + sizes[node], 0);
  const boxes = new Map(); // By node.
  let deepest = 0;
  function place(nodes, left, depth) {
    for (const node of nodes.toSorted((a, b) => sizes[b] - sizes[a])) {
      const width = sizes[node] / shown;
      if (width < NARROWEST) break;
      const { name, style = "", ...properties } = describe(node);
      const read = () => (find("#flame .readout").textContent = properties.title);
      boxes.set(node, element("button", {
        ...properties, tabIndex: boxes.size ? -1 : 0,
        style: `left: ${100 * left}%; width: ${100 * width}%; top: ${depth * FLAME_ROW}px; ${style}`,
        onfocus: read, onpointerenter: read, onclick: () => zoom(node === root ? -1 : node, node),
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
  return boxes;
}

function focusBox(boxes, node) {
  if (node !== undefined) (boxes.get(node) ?? [...boxes.values()][0])?.focus();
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
