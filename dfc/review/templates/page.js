"use strict";
const { storageKey, classes, header, rows } = JSON.parse(document.getElementById("data").textContent);
const enlarged = document.querySelector("dialog");
const statusLine = document.getElementById("status");
const allControls = [...document.querySelectorAll(".marks")];
const fileControls = allControls.filter((controls) => controls.dataset.file);

// A file is known by its folder's ID and its path from there, which are the last and the first cell of its row.
const fileOf = (row) => `${row.at(-1)}/${row[0]}`;
const keyOf = (controls) => controls.dataset.file ?? controls.id;
const byFile = (table) => new Map(table.map((row) => [fileOf(row), row]));

// `marks` holds { label, out } for each file, scene and section. `loaded` replaces `rows` once a table was loaded.
let review = { marks: {}, loaded: null };
let wouldBeLost = false;

function restore() {
  try {
    review = JSON.parse(localStorage.getItem(storageKey)) ?? review;
  } catch {
    // The browser allows no storage. `store` tells the user.
  }
  showMarks();
}

function store() {
  try {
    localStorage.setItem(storageKey, JSON.stringify(review));
    wouldBeLost = false;
  } catch {
    wouldBeLost = true;
  }
  showMarks();
}

// A class, null for "leave out", or "" for no mark. An image's own mark wins over its scene's, and that over its group's.
function markOf(controls) {
  if (!controls) return "";
  const { label = "", out = false } = review.marks[keyOf(controls)] ?? {};
  return out ? null : label.trim() || inheritedBy(controls);
}

function inheritedBy(controls) {
  return controls.dataset.within ? markOf(document.getElementById(controls.dataset.within)) : "";
}

function marksByFile() {
  const marks = fileControls.map((controls) => [controls.dataset.file, markOf(controls)]);
  return new Map(marks.filter(([, mark]) => mark !== ""));
}

function showMarks() {
  const typed = Object.values(review.marks).map(({ label = "" }) => label.trim());
  const names = [...new Set([...classes, ...typed])].filter(Boolean);
  for (const controls of allControls) {
    const { label = "", out = false } = review.marks[keyOf(controls)] ?? {};
    const field = controls.querySelector(".class");
    const inherited = inheritedBy(controls);
    controls.querySelector(".out").checked = out;
    controls.querySelector(".out").indeterminate = !out && !label && inherited === null;
    if (field?.type === "checkbox") {
      field.checked = Boolean(label);
      field.indeterminate = !label && !out && Boolean(inherited);
    } else if (field) {
      if (field.value !== label) field.value = label;
      field.placeholder = out || inherited === null ? "left out" : inherited || "known or new";
      showHint(controls.querySelector(".hint"), out ? "" : label.trim(), names);
    }
  }
  const marks = [...marksByFile().values()];
  const leftOut = marks.filter((mark) => mark === null).length;
  statusLine.textContent = marks.length ? `${marks.length - leftOut} labelled, ${leftOut} left out.` : "Nothing is marked.";
  if (wouldBeLost) statusLine.append(" This browser cannot keep the marks, so save before you close the page.");
}

function showHint(hint, name, names) {
  hint.replaceChildren();
  if (!name || classes.includes(name)) return;
  const distance = (other) => editDistance(plain(name), plain(other));
  const [nearest] = names.filter((other) => other !== name).sort((one, other) => distance(one) - distance(other));
  hint.append("This will be a new class. ");
  if (nearest && distance(nearest) <= Math.min(2, Math.floor(plain(name).length / 3))) {
    const button = Object.assign(document.createElement("button"), { type: "button", value: nearest });
    button.textContent = `Did you mean “${nearest}”?`;
    hint.append(button);
  }
}

function plain(name) {
  return name.normalize("NFKC").toLowerCase().replace(/[\s_-]/g, "").replace(/(?<!\d)0+(?=\d)/g, "");
}

// Levenshtein's, in which swapping two neighbouring letters also counts as one edit.
function editDistance(one, other) {
  const table = [];
  for (let i = 0; i <= one.length; i++) {
    table[i] = [i];
    for (let j = 1; j <= other.length; j++) {
      const isSwap = i > 1 && j > 1 && one[i - 1] === other[j - 2] && one[i - 2] === other[j - 1];
      const replaced = i ? table[i - 1][j - 1] + (one[i - 1] !== other[j - 1]) : Infinity;
      const removed = i ? table[i - 1][j] + 1 : Infinity;
      table[i][j] = Math.min(table[i][j - 1] + 1, removed, replaced, isSwap ? table[i - 2][j - 2] + 1 : Infinity);
    }
  }
  return table[one.length][other.length];
}

function setMark(controls, change) {
  review.marks[keyOf(controls)] = { ...review.marks[keyOf(controls)], ...change };
}

// The same rule as dfc's own tables: an apostrophe stops a spreadsheet from running text as a formula.
const FORMULA = /^[' ]*[=+\-@\t\r]/;
const toCell = (text) => `"${(FORMULA.test(text) ? `'${text}` : text).replaceAll('"', '""')}"`;

function parseCsv(text) {
  const table = [[]];
  for (const [, quoted, bare, end] of `${text.trimEnd()}\n`.matchAll(/(?:"((?:[^"]|"")*)"|([^,\r\n]*))(,|\r?\n)/gy)) {
    const cell = quoted?.replaceAll('""', '"') ?? bare;
    table.at(-1).push(cell.startsWith("'") && FORMULA.test(cell) ? cell.slice(1) : cell);
    if (end !== ",") table.push([]);
  }
  return table.slice(0, -1);
}

function save() {
  const table = byFile(review.loaded ?? rows);
  for (const [file, mark] of marksByFile()) {
    const [, folder, path] = file.match(/^(.*?)\/(.*)$/s);
    if (mark === null) table.delete(file);
    else table.set(file, [path, mark, ...(table.get(file)?.slice(2) ?? [folder])]);
  }
  if (!table.size) {
    statusLine.textContent = "There is nothing to save, because no image has a label.";
    return;
  }
  const lines = [header, ...table.values()].map((row) => `${row.map(toCell).join(",")}\n`);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(lines, { type: "text/csv" }));
  link.download = "labels.csv";
  link.click();
  wouldBeLost = false;
  statusLine.textContent = `Saved labels.csv, with ${table.size} image(s).`;
}

// Marks that are already on the page win. Rows of files that the page does not show are kept for the next save.
function load(text) {
  const [names, ...cells] = parseCsv(text);
  const [saved, given] = [byFile(cells), byFile(rows)];
  const shown = new Set(fileControls.map(keyOf));
  if (String(names) !== String(header) || ![...saved.keys()].some((file) => shown.has(file) || given.has(file))) {
    statusLine.textContent = "That file was not saved from a page of these images, so nothing was loaded.";
    return;
  }
  for (const controls of fileControls.filter((controls) => markOf(controls) === "")) {
    const [now, before] = [saved, given].map((table) => table.get(keyOf(controls))?.[1]);
    if (now !== before) setMark(controls, now === undefined ? { out: true } : { label: now });
  }
  review.loaded = [...cells.filter((row) => !shown.has(fileOf(row))), ...rows.filter((row) => shown.has(fileOf(row)))];
  store();
}

document.addEventListener("click", ({ target }) => {
  const picture = target.closest(".picture");
  if (picture) {
    enlarged.querySelector("img").src = picture.querySelector("img").src;
    enlarged.querySelector("p").textContent = `${picture.nextElementSibling.textContent}: ${picture.dataset.name}`;
    enlarged.showModal();
  } else if (target === enlarged) {
    enlarged.close();
  } else if (target.matches(".hint button")) {
    const controls = target.closest(".marks");
    setMark(controls, { label: target.value });
    controls.querySelector(".class").focus();
    store();
  }
});

if (statusLine) {
  const [main, chooser, suggestions] = ["main", "#file", "#classes"].map((selector) => document.querySelector(selector));
  main.addEventListener("input", ({ target }) => {
    const label = target.type === "checkbox" && !target.checked ? "" : target.value;
    setMark(target.closest(".marks"), target.matches(".out") ? { out: target.checked } : { label });
    store();
  });
  main.addEventListener("change", ({ target }) => {
    const name = target.list && target.value.trim();
    if (name && ![...suggestions.options].some(({ value }) => value === name)) suggestions.append(new Option(name, name));
  });
  chooser.addEventListener("change", async () => {
    if (chooser.files.length) load(await chooser.files[0].text());
    chooser.value = "";
  });
  document.getElementById("load").addEventListener("click", () => chooser.click());
  document.getElementById("save").addEventListener("click", save);
  window.addEventListener("beforeunload", (event) => wouldBeLost && event.preventDefault());
  window.addEventListener("storage", restore); // the same page in another tab
  window.addEventListener("pageshow", restore);
}
