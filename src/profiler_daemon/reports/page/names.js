// Names of ops and kernels in tables. They wrap, since the end of a name is often all that tells it apart.

const LONGEST_WHOLE = 110;
const KEPT = { start: 45, before: 15, after: 35 };

// A line may break after these, before it breaks inside a word.
const breakable = name => name.split(/(?<=::|[#<,./]|[a-z]_)/).flatMap(piece => [piece, element("wbr", {})]);

function sharedLength(one, other) {
  let length = 0;
  while (length < one.length && one[length] === other[length]) length++;
  return length;
}

// Its start, and the places where it first differs from each of the others.
function shortened(name, others) {
  const places = others.filter(other => other !== name).map(other => sharedLength(name, other));
  const ranges = [[0, KEPT.start], ...places.map(place => [place - KEPT.before, place + KEPT.after])];
  let [short, done] = ["", 0];
  for (const [from, to] of ranges.sort((a, b) => a[1] - b[1])) {
    if (to <= done) continue;
    short += (from > done ? "…" : "") + name.slice(Math.max(from, done), to);
    done = to;
  }
  return done < name.length ? `${short}…` : short;
}

function nameCell(name, others) {
  const short = name.length > LONGEST_WHOLE ? shortened(name, others) : name;
  const words = element("span", {}, ...breakable(short));
  if (short === name) return element("td", { className: "name" }, words);
  const onclick = ({ target }) => {
    const isWhole = target.ariaExpanded !== "true";
    words.replaceChildren(...breakable(isWhole ? name : short));
    Object.assign(target, { ariaExpanded: isWhole, textContent: isWhole ? "less" : "more" });
  };
  return element("td", { className: "name" }, words, element("button", { onclick, ariaExpanded: false }, "more"));
}
