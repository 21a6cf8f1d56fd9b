// The list from which counters are chosen.

let pickedKeys = null; // Once the reader has chosen, the choice holds for every rank.

const shownTracks = run => run.counters.tracks.filter(track => pickedKeys?.has(track.key) ?? track.isShown);

function fillPicker(run) {
  const shown = new Set(run ? shownTracks(run) : []);
  const groups = new Map();
  for (const track of run?.counters.tracks ?? []) {
    if (!groups.has(track.group)) groups.set(track.group, element("fieldset", {}, element("legend", {}, track.group)));
    const onchange = event => {
      pickedKeys ??= new Set([...shown].map(each => each.key));
      if (event.target.checked) pickedKeys.add(track.key);
      else pickedKeys.delete(track.key);
      drawCounters(run);
    };
    const box = element("input", { type: "checkbox", checked: shown.has(track), onchange });
    groups.get(track.group).append(element("label", {}, box, track.title));
  }
  find("#counters .picker").replaceChildren(...groups.values());
}

// It closes when the focus goes elsewhere too, or it would cover what has the focus.
function setUpPicker() {
  const details = find("#counters details");
  for (const name of ["click", "focusin"]) {
    document.addEventListener(name, event => {
      if (!details.contains(event.target)) details.open = false;
    });
  }
  document.addEventListener("keydown", event => {
    if (event.key !== "Escape" || !details.open) return;
    details.open = false;
    find("#counters summary").focus();
  });
}
