"use strict";

const report = JSON.parse(document.getElementById("data").textContent);

const colourOf = name => (Object.hasOwn(report.colours, name) ? report.colours[name] : "#6b7480");

const legendEntry = (name, words) => coloured(element("li", {}, words), colourOf(name));

const find = selector => document.querySelector(selector);

// Strings become text nodes, so no name is ever parsed as HTML.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

// What stands between backticks becomes a code element.
const withCode = text => text.split(/`([^`]+)`/).map((piece, index) => (index % 2 ? element("code", {}, piece) : piece));

const items = lines => lines.map(line => element("li", {}, ...withCode(line)));
const titled = lines => lines.map(([title, line]) => element("li", {}, element("b", {}, `${title}: `), ...withCode(line)));
const figure = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));

function coloured(made, colour) {
  made.style.setProperty("--colour", colour);
  return made;
}

// Plotly reads tags and entities in every label. Names are also kept out of its templates, which read "%{x}".
const plain = name => name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

const WHOLE = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const count = value => WHOLE.format(value);
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = share => `${(100 * share).toFixed(share > 0 && share < 0.01 ? 1 : 0)}%`;
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const largest = values => values.reduce((most, value) => Math.max(most, value), 0);

const unitOf = us => (us >= 999500 ? ["s", 1e6] : us >= 999.5 ? ["ms", 1e3] : ["us", 1]);

function duration(us) {
  if (!us) return us === 0 ? "0" : "not measured";
  const [unit, scale] = unitOf(us);
  const value = us / scale;
  return `${value >= 99.95 ? count(value) : value.toFixed(value >= 9.995 ? 1 : 2)} ${unit}`;
}

function say(section, ...sentences) {
  find(`${section} .caption`).replaceChildren(...withCode(sentences.filter(Boolean).join(" ")));
}

function drawNotes() {
  find("#notes").hidden = !report.notes.length;
  find("#notes ul").append(...items(report.notes));
}

// Shows either the section's body or the sentence that says why it has none.
function hasBody(section, has) {
  find(`${section} .empty`).hidden = Boolean(has);
  for (const body of document.querySelectorAll(`${section} .body`)) body.hidden = !has;
  return has;
}

const axis = more => ({ gridcolor: "#edf0f4", linecolor: "#cbd2dc", zeroline: false, ...more });
const axisTitle = text => ({ text, standoff: 6 });

function draw(chart, traces, layout, listeners = {}) {
  const common = {
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: "#5c6878" },
    margin: { l: 64, r: 8, t: 8, b: 40 },
    hoverlabel: { bgcolor: "#fff", bordercolor: "#cbd2dc", align: "left", font: { color: "#1b2430", size: 12 } },
    showlegend: false,
  };
  chart.style.height = `${layout.height}px`;
  Plotly.react(chart, traces, { ...common, ...layout }, { displayModeBar: false, responsive: true, showTips: false, doubleClick: false });
  for (const [event, listener] of Object.entries(listeners)) {
    chart.removeAllListeners(event);
    chart.on(event, listener);
  }
}
