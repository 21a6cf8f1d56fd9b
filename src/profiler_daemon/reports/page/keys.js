// `actions` has a function for each key's name, such as "Home" or "Shift+ArrowLeft".
function onKeys(target, actions) {
  target.onkeydown = event => {
    const name = event.shiftKey && event.key.length > 1 ? `Shift+${event.key}` : event.key;
    if (event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(actions, name)) return;
    event.preventDefault();
    actions[name]();
  };
}

// `move` takes how many places to go, which is infinite for an end.
const movingKeys = move => ({
  ArrowLeft: () => move(-1), ArrowRight: () => move(1),
  PageUp: () => move(-10), PageDown: () => move(10),
  Home: () => move(-Infinity), End: () => move(Infinity),
});

// `around` gives the time under the chart's cursor, if it has one.
const zoomingKeys = (around = () => null) => ({
  "+": () => zoomBy(0.5, around()), "=": () => zoomBy(0.5, around()), "-": () => zoomBy(2, around()),
  "Shift+ArrowLeft": () => panBy(-0.25), "Shift+ArrowRight": () => panBy(0.25),
  0: showAll, Escape: showAll,
});

// A browser leaves an element where it is if it is in the window, even when a sticky column or bar covers it.
function keepFocusInView() {
  document.addEventListener("focusin", ({ target }) => {
    if (target.matches(":focus-visible") && !target.closest("#view")) target.scrollIntoView({ block: "nearest", inline: "nearest" });
  });
}
