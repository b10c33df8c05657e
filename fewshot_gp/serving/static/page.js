// The serving page. It sends photos a few at a time, and holds all answers and corrections itself.
import { $, counted, make, number, showList, showPager } from "../shared/dom.js";
import { cardOf } from "./cards.js";
import { chosen, dropped } from "./files.js";

const ON_A_PAGE = 48;
const AT_ONCE = 8;
const FORM_BYTES = 2 ** 16; // What a request needs beside its files.

const model = await (await fetch("model")).json();
const waiting = [];
const cards = [];
let start = 0;
let isSending = false;
let hasUnsavedWork = false;

async function post(route, options) {
  for (;;) {
    const response = await fetch(route, { method: "POST", ...options });
    if (response.ok) return response;
    if (response.status !== 503) {
      const isJson = response.headers.get("Content-Type") === "application/json";
      throw new Error(isJson ? (await response.json()).error : await response.text());
    }
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

const keyOf = ({ name, file }) => JSON.stringify([name, file.size, file.lastModified]);

function add(files) {
  const known = new Set([...cards.map(({ key }) => key), ...waiting.map(keyOf)]);
  for (const own of files.filter((own) => !known.has(keyOf(own)))) {
    if (own.file.size + FORM_BYTES <= model.limits.bytes) waiting.push(own);
    else cards.push({ key: keyOf(own), name: own.name, error: `It is larger than ${model.limits.bytes / 2 ** 20} MiB.` });
  }
  if (!isSending) send();
}

function nextRequest() {
  let bytes = FORM_BYTES;
  return waiting.slice(0, AT_ONCE).filter(({ file }) => (bytes += file.size) <= model.limits.bytes);
}

async function send() {
  isSending = true;
  $("problem").replaceChildren();
  try {
    while (waiting.length) {
      show();
      const files = nextRequest();
      const body = new FormData();
      for (const { name, file } of files) body.append("images", file, name);
      const found = await (await post("review", { body })).json();
      cards.push(...found.cards.map((card, n) => ({ ...card, key: keyOf(files[n]), checked: false })));
      waiting.splice(0, files.length);
    }
  } catch (error) {
    const left = counted(waiting.splice(0).length, "photo");
    $("problem").replaceChildren(`${left} got no answer: ${error.message} Drop them again to carry on.`);
  }
  isSending = false;
  show();
}

// Doubtful photos come first, and unreadable ones last. A correction moves nothing.
const byNeed = (first, second) => Boolean(first.error) - Boolean(second.error) || second.doubtful - first.doubtful || second.need - first.need || 0;

function show() {
  const items = cards.toSorted(byNeed).slice(start, start + ON_A_PAGE);
  showList($("cards"), items, ({ key }) => key, (card) => cardOf(card, model, changed));
  showPager($("pager"), { start, items, total: cards.length }, (way) => {
    start += way === "next" ? ON_A_PAGE : -ON_A_PAGE;
    show();
    $("cards").querySelector("input")?.focus();
  });
  summarise();
}

function changed() {
  hasUnsavedWork = true;
  summarise();
}

function summarise() {
  const count = (key) => cards.filter((card) => card[key]).length;
  const parts = [counted(cards.length, "photo"), `${number(count("doubtful"))} to look at`, `${number(count("checked"))} checked`];
  if (count("error")) parts.push(`${number(count("error"))} unreadable`);
  if (waiting.length) parts.push(`${number(waiting.length)} still to come`);
  $("summary").textContent = cards.length + waiting.length ? `${parts.join(", ")}.` : "";
  $("download").disabled = $("advice").hidden = !count("cells");
  document.body.ariaBusy = isSending;
}

$("download").onclick = async () => {
  const rows = cards.filter(({ cells }) => cells).sort(byNeed).map(({ cells, labels = [], checked }) => ({ cells, labels, checked }));
  try {
    const response = await post("spreadsheet", { body: JSON.stringify(rows), headers: { "Content-Type": "application/json" } });
    make("a", { href: URL.createObjectURL(await response.blob()), download: "answers.csv" }).click();
    hasUnsavedWork = false;
  } catch (error) {
    $("problem").textContent = `The spreadsheet could not be made: ${error.message} Keep this page open, and try again.`;
  }
};

for (const kind of ["photos", "folder"]) {
  $(`choose-${kind}`).onclick = () => $(kind).click();
  $(kind).onchange = () => {
    add(chosen($(kind)));
    $(kind).value = "";
  };
}
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = async (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  add(await dropped(event.dataTransfer));
};
window.onbeforeunload = (event) => {
  if (hasUnsavedWork) event.preventDefault();
};

document.title = $("title").textContent = model.name;
$("classes").append(...model.classes.map((value) => make("option", { value })));
summarise();
