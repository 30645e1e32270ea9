"use strict";
const { storageKey, classes, header, rows, rejectLabel, leftOutColumn } = JSON.parse(document.getElementById("data").textContent);
const enlarged = document.querySelector("dialog");
const statusLine = document.getElementById("status");
const allControls = [...document.querySelectorAll(".marks")];
const fileControls = allControls.filter((controls) => controls.dataset.file);

// A file is known by its folder's ID and its path from there, which are the last and the first cell of its row.
const fileOf = (row) => `${row.at(-1)}/${row[0]}`;
const keyOf = (controls) => controls.dataset.file ?? controls.id;
const byFile = (table) => new Map(table.map((row) => [fileOf(row), row]));

// `marks` holds { label, reject, out } for each file, scene and section. Once a table was loaded, `loaded` replaces
// `rows`, and `leftOut` holds the tokens of the files that it left out and that this page does not show.
let review = { marks: {}, loaded: null, leftOut: [] };
let beforeLoad = null;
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

// A label, null for "leave out", or "" for no mark. An image's own mark wins over its scene's, and that over its group's.
// A box that is unticked (false, and not merely absent) excepts the image from that mark of its group.
function markOf(controls) {
  if (!controls) return "";
  const { label = "", reject, out } = review.marks[keyOf(controls)] ?? {};
  if (out) return null;
  if (reject) return rejectLabel;
  const inherited = inheritedBy(controls);
  const isExcepted = (out === false && inherited === null) || (reject === false && inherited === rejectLabel);
  return label.trim() || (isExcepted ? "" : inherited);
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
    const { label = "" } = review.marks[keyOf(controls)] ?? {};
    const [field, reject] = [".class", ".reject"].map((selector) => controls.querySelector(selector));
    const mark = markOf(controls);
    const name = mark === rejectLabel ? "" : (mark ?? "");
    controls.querySelector(".out").checked = mark === null;
    if (reject) reject.checked = mark === rejectLabel;
    if (field?.type === "checkbox") {
      field.checked = Boolean(name && label);
      field.indeterminate = Boolean(name && !label);
    } else if (field) {
      if (field.value !== label) field.value = label;
      field.placeholder = mark === null ? "left out" : mark === rejectLabel ? "rejected" : name || "known or new";
      field.style.width = `${Math.max(14, (label || field.placeholder).length + 5)}ch`;
      showHint(controls.querySelector(".hint"), name && label.trim(), names);
    }
  }
  const marks = [...marksByFile().values()];
  const [leftOut, rejected] = [null, rejectLabel].map((kind) => marks.filter((mark) => mark === kind).length);
  const counts = `${marks.length - leftOut - rejected} labelled, ${rejected ? `${rejected} rejected, ` : ""}${leftOut} left out.`;
  statusLine.textContent = marks.length ? counts : "Nothing is marked.";
  document.getElementById("undo").hidden = !beforeLoad;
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

// A new mark replaces the one before it. A class that was typed stays in its field while a box is ticked.
function setMark(controls, change) {
  const { label } = review.marks[keyOf(controls)] ?? {};
  review.marks[keyOf(controls)] = { label, ...change };
}

function changeFor(mark, controls) {
  if (mark === "") return inheritedBy(controls) === null ? { out: false } : { reject: false };
  return mark === null ? { out: true } : mark === rejectLabel ? { reject: true } : { label: mark };
}

// A table has no row for a file that is left out, so that any program can read it. It notes a short hash (FNV-1a) instead.
function tokenOf(file) {
  let hash = 0xcbf29ce484222325n;
  for (const byte of new TextEncoder().encode(file)) hash = BigInt.asUintN(64, (hash ^ BigInt(byte)) * 0x100000001b3n);
  return `x${hash.toString(36)}`;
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
  const leftOut = [...(review.leftOut ?? [])];
  for (const [file, mark] of marksByFile()) {
    if (mark === null) leftOut.push(tokenOf(file));
    const [, folder, path] = file.match(/^(.*?)\/(.*)$/s);
    if (mark === null) table.delete(file);
    else table.set(file, [path, mark, ...(table.get(file)?.slice(2) ?? [folder])]);
  }
  if (!table.size) {
    statusLine.textContent = "There is nothing to save, because no image has a label.";
    return;
  }
  const cells = [...table.values()].map((row) => [...row, ""]);
  leftOut.forEach((token, place) => (cells[place % cells.length][header.length] += `${token} `));
  const lines = [[...header, leftOutColumn], ...cells].map((row) => `${row.map(toCell).join(",")}\n`);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(lines, { type: "text/csv" }));
  link.download = "labels.csv";
  link.click();
  wouldBeLost = false;
  statusLine.textContent = `Saved labels.csv, with ${table.size} image(s).`;
}

// Marks that are already on the page win. Rows of files that the page does not show are kept for the next save, and
// files that the table does not know of stay as they are.
function load(text) {
  const [names, ...cells] = parseCsv(text.replace(/^\uFEFF/, ""));
  const [saved, given] = [byFile(cells.map((row) => row.slice(0, header.length))), byFile(rows)];
  const shown = new Set(fileControls.map(keyOf));
  const isKnown = (file) => shown.has(file) || given.has(file);
  if (String(names?.slice(0, header.length)) !== String(header) || ![...saved.keys()].some(isKnown)) {
    statusLine.textContent = "That file was not saved from a page of these images, so nothing was loaded.";
    return;
  }
  beforeLoad = structuredClone(review);
  const tokens = new Set(cells.flatMap((row) => row[header.length]?.split(" ") ?? []).filter(Boolean));
  const isLeftOut = (file) => !saved.has(file) && tokens.has(tokenOf(file));
  const wanted = new Map();
  const conflicts = new Set();
  for (const controls of fileControls) {
    const [file, mark] = [keyOf(controls), markOf(controls)];
    const label = saved.get(file)?.[1];
    const theirs = isLeftOut(file) ? null : label === given.get(file)?.[1] ? "" : (label ?? "");
    if (mark !== "" && theirs !== "" && mark !== theirs) conflicts.add(file);
    if (mark === "" && (saved.has(file) || theirs === null)) wanted.set(controls, theirs);
  }
  markGroups(wanted);
  for (const [controls, mark] of wanted) if (markOf(controls) !== mark) setMark(controls, changeFor(mark, controls));

  const added = [...given.keys()].filter((file) => !saved.has(file) && !isLeftOut(file));
  const kept = rows.filter((row) => shown.has(fileOf(row)) || !isLeftOut(fileOf(row)));
  review.loaded = [...byFile([...kept, ...[...saved.values()].filter((row) => !shown.has(fileOf(row)))]).values()];
  for (const file of shown) tokens.delete(tokenOf(file));
  review.leftOut = [...tokens];
  store();
  if (conflicts.size) statusLine.append(` ${conflicts.size} image(s) have another mark in that file, and keep this page's.`);
  if (added.length) statusLine.append(` ${added.length} image(s) are not in that file, and stay in the set.`);
  if (kept.length < rows.length) statusLine.append(` It also leaves out ${rows.length - kept.length} that have no card here.`);
}

// A group whose images are all in the table gets the mark that most of them have, so that it can be renamed as one.
function markGroups(wanted) {
  const isWithin = (controls, group) =>
    Boolean(controls?.dataset.within) &&
    (controls.dataset.within === group.id || isWithin(document.getElementById(controls.dataset.within), group));
  for (const group of allControls.filter((controls) => controls.id)) {
    const members = fileControls.filter((controls) => isWithin(controls, group));
    if (!members.every((controls) => wanted.has(controls))) continue;
    const counts = new Map();
    for (const controls of members) counts.set(wanted.get(controls), (counts.get(wanted.get(controls)) ?? 0) + 1);
    const named = [...counts].filter(([mark]) => mark !== "" && (mark === null || group.querySelector(".class")));
    const [mark, count] = named.sort((one, other) => other[1] - one[1])[0] ?? ["", 0];
    const canExcept = !counts.has("") || mark === null;
    if (2 * count > members.length && canExcept && markOf(group) !== mark) setMark(group, changeFor(mark, group));
  }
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
    const controls = target.closest(".marks");
    const label = target.type === "checkbox" && !target.checked ? "" : target.value;
    const [box, mark] = target.matches(".out") ? ["out", null] : ["reject", rejectLabel];
    if (target.matches(".class")) setMark(controls, { label });
    else setMark(controls, target.checked || inheritedBy(controls) === mark ? { [box]: target.checked } : {});
    beforeLoad = null;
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
  document.getElementById("undo").addEventListener("click", () => {
    [review, beforeLoad] = [beforeLoad, null];
    store();
  });
  document.getElementById("save").addEventListener("click", save);
  window.addEventListener("beforeunload", (event) => wouldBeLost && event.preventDefault());
  window.addEventListener("storage", restore); // the same page in another tab
  window.addEventListener("pageshow", restore);
}
