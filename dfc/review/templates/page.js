"use strict";
const enlarged = document.querySelector("dialog");
const status = document.getElementById("status");
let isSaved = true;

document.addEventListener("click", ({ target }) => {
  const picture = target.closest(".picture");
  if (picture) {
    enlarged.querySelector("img").src = picture.querySelector("img").src;
    enlarged.querySelector("p").textContent = `${picture.nextElementSibling.textContent}: ${picture.dataset.name}`;
    enlarged.showModal();
  } else if (target === enlarged) {
    enlarged.close();
  }
});

// A class, null for "leave out", or "" for no mark.
function markOf(controls) {
  if (!controls) return "";
  return controls.querySelector(".out").checked ? null : controls.querySelector(".class").value.trim();
}

// By file. An image's own mark wins over its group's, and "leave out" over a class on another of its cards.
function allMarks() {
  const marks = new Map();
  for (const section of document.querySelectorAll("section")) {
    const whole = markOf(section.querySelector(".whole"));
    for (const holder of [section, ...section.querySelectorAll("article")]) {
      const own = holder === section ? "" : markOf(holder.querySelector(".marks"));
      const mark = own === "" ? whole : own;
      if (mark !== "") JSON.parse(holder.dataset.files).forEach((file) => marks.get(file) === null || marks.set(file, mark));
    }
  }
  return marks;
}

function showMarks() {
  for (const section of document.querySelectorAll("section")) {
    const whole = markOf(section.querySelector(".whole"));
    for (const field of section.querySelectorAll("article .class")) {
      field.placeholder = whole === null ? "left out" : whole || "known or new";
    }
  }
  const marks = [...allMarks().values()];
  const leftOut = marks.filter((mark) => mark === null).length;
  status.textContent = marks.length ? `${marks.length - leftOut} labelled, ${leftOut} left out.` : "Nothing is marked.";
}

// The same rule as dfc's own tables: an apostrophe stops a spreadsheet from running text as a formula.
function cell(text) {
  const safe = /^[' ]*[=+\-@\t\r]/.test(text) ? `'${text}` : text;
  return `"${safe.replaceAll('"', '""')}"`;
}

function save() {
  const [header, ...given] = JSON.parse(document.getElementById("table").textContent);
  const rows = new Map(given.map((row) => [row[0], row]));
  for (const [file, mark] of allMarks()) {
    if (mark === null) rows.delete(file);
    else rows.set(file, [file, mark, ...(rows.get(file) ?? []).slice(2)]);
  }
  if (!rows.size) {
    status.textContent = "There is nothing to save. Give an image or a group a class first.";
    return;
  }
  const lines = [header, ...rows.values()].map((row) => `${row.map(cell).join(",")}\n`);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(lines, { type: "text/csv" }));
  link.download = "labels.csv";
  link.click();
  isSaved = true;
  status.textContent = `Saved labels.csv, with ${rows.size} image(s).`;
}

if (status) {
  document.addEventListener("input", () => {
    isSaved = false;
    showMarks();
  });
  document.addEventListener("change", ({ target }) => {
    const name = target.matches(".class") && target.value.trim();
    const classes = document.getElementById("classes");
    if (name && ![...classes.options].some((option) => option.value === name)) classes.append(new Option(name, name));
  });
  document.getElementById("save").addEventListener("click", save);
  window.addEventListener("beforeunload", (event) => isSaved || event.preventDefault());
}
