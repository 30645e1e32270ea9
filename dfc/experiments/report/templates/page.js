// Without this script every pane shows, one below the other.
document.body.classList.add("scripted");

// A table that is too wide is cut into several, each with the rows' names. Scrolling would hide parts of its cells.
const wholeTables = new Map([...document.querySelectorAll(".fitted")].map((box) => [box, box.firstElementChild]));

// A copy with the rows' names, and the columns from `first` up to `end`. Column 0 holds the names.
function withColumns(table, first, end) {
  const copy = table.cloneNode(true);
  for (const row of copy.rows) {
    let start = 0;
    for (const cell of [...row.cells]) {
      const stop = start + cell.colSpan;
      const kept = Math.max(0, Math.min(stop, end) - Math.max(start, first)) + (start === 0 ? 1 : 0);
      start = stop;
      if (kept) cell.colSpan = kept;
      else cell.remove();
    }
  }
  return copy;
}

function fit(box, whole) {
  const overflows = () => box.scrollWidth > box.clientWidth;
  box.replaceChildren(whole);
  if (!overflows()) return;
  // Where each heading ends, widest first: columns under one heading stay together if they can.
  const ends = [...whole.tHead.rows].flatMap((row) => {
    let end = 0;
    return [...row.cells].map((cell) => (end += cell.colSpan)).reverse();
  });
  const parts = [];
  for (let first = 1; first < ends[0]; ) {
    const fits = (end) => (box.replaceChildren(withColumns(whole, first, end)), !overflows());
    const end = ends.find((end) => end > first && fits(end)) ?? first + 1;
    parts.push(withColumns(whole, first, end));
    first = end;
  }
  box.replaceChildren(...parts);
}

function fitShown(within = document) {
  for (const box of within.querySelectorAll(".fitted")) if (box.clientWidth) fit(box, wholeTables.get(box));
}

for (const section of document.querySelectorAll("section:has(.switch)")) {
  const groups = [...section.querySelectorAll(".switch div")];
  const panes = [...section.querySelectorAll(".pane")].map((node) => ({ node, choice: JSON.parse(node.dataset.choice) }));
  let current = panes[0];
  const show = () => {
    for (const pane of panes) pane.node.hidden = pane !== current;
    fitShown(section);
    groups.forEach((group, level) => {
      for (const button of group.children) button.setAttribute("aria-pressed", button.value === current.choice[level]);
    });
  };
  groups.forEach((group, level) => {
    for (const button of group.children) {
      // Not every combination was run, so go to the nearest one that was.
      button.onclick = () => {
        const kept = (pane) => pane.choice.filter((text, at) => text === current.choice[at]).length;
        current = panes.filter((pane) => pane.choice[level] === button.value).sort((a, b) => kept(b) - kept(a))[0];
        show();
      };
    }
  });
  show();
}

let width = innerWidth; // a phone also reports a resize whenever its address bar moves
addEventListener("resize", () => {
  if (innerWidth !== width) fitShown();
  width = innerWidth;
});
for (const [event, isPrinting] of [["beforeprint", true], ["afterprint", false]]) {
  addEventListener(event, () => {
    document.body.classList.toggle("printing", isPrinting);
    document.querySelector("details").open = isPrinting;
    fitShown();
  });
}
document.querySelector("#published").onchange = () => fitShown();
document.querySelector("details").ontoggle = (event) => fitShown(event.target);
