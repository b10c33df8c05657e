// The Review view: every label, those that look wrong, the skipped photos and the replaced ones, a page at a time.
// A tile stays in its place when it is corrected, so the next click lands on what the user has seen.
import { saveLabels } from "./actions.js";
import { $, make, number, percent, picture, pictureAddress, showList, showPager } from "../shared/dom.js";
import { reportFailure } from "./messages.js";
import { attachPicker } from "./picker.js";
import { ask, classNames, loading, saved, shared } from "./server.js";

const PAGE = 24;
const PARTS = {
  labels: { hint: "The latest come first. Click a photo to enlarge it or to change its label.", none: "There is no label yet." },
  doubted: { hint: "A model that never saw the label takes the photo for another class.", none: "No label looks wrong." },
  skipped: { hint: "These are never suggested. Click one to label it.", none: "No image was skipped." },
  replaced: { hint: "Another picture has taken the place of each of these labelled photos.", none: "No photo was replaced." },
};

let part = "labels";
let className = null; // Null stands for all classes.
let start = 0;
let tiles = [];
let isLoading = false;
let latestLoad = 0;
let inspected = null;
let isCountingDoubted = false;

const partButton = (name) => document.querySelector(`[data-part=${name}]`);

function showBar() {
  const { classes, labelled, skipped, replaced } = shared.status;
  const options = [{ name: "", count: labelled }, ...classes];
  const caption = (option, { name, count }) => (option.textContent = `${name || "All classes"} (${number(count)})`);
  showList($("review-class"), options, ({ name }) => name, ({ name }) => new Option("", name), caption);
  $("review-class").value = part === "labels" ? (className ?? "") : "";
  partButton("skipped").textContent = `Skipped (${number(skipped)})`;
  partButton("replaced").textContent = `Replaced (${number(replaced)})`;
  partButton("replaced").hidden = !replaced && part !== "replaced";
  for (const name of Object.keys(PARTS)) partButton(name).ariaCurrent = String(name === part);
  $("review-hint").textContent = PARTS[part].hint;
  $("keep-all").hidden = part !== "replaced" || !tiles.some(isWaitingForLabel);
}

function showDoubtedCount(count) {
  partButton("doubted").textContent = `Look wrong (${number(count)})`;
  partButton("doubted").classList.toggle("danger", count > 0);
}

// This takes several fits, so the page does not wait for it, and asks for only one count at a time.
async function countDoubted() {
  if (isCountingDoubted || shared.status.failure) return;
  isCountingDoubted = true;
  const { step } = shared.status;
  try {
    showDoubtedCount((await ask("review", { part: "doubted", start: 0, count: 1 })).total);
  } catch (error) {
    reportFailure(error.message);
  }
  isCountingDoubted = false;
  if (step !== shared.status.step) countDoubted();
}

// `card` is what the server last said, and `shown` has the corrections that are still being saved too.
function tileOf(card) {
  const tile = { card, shown: card, proposal: card.proposal, unsaved: 0, note: "", isGone: false };
  const inspectIt = () => inspect(tile);
  const buttons = [make("button", { className: "label", title: "Change the label", onclick: inspectIt })];
  if (card.proposal) {
    const [name, share] = card.proposal;
    buttons.push(
      make("button", { className: "accept", onclick: () => relabel([tile], name) }, `Change to ${name} (${percent(share)})`),
      make("button", { className: "right", onclick: () => relabel([tile], tile.shown.label, { is_confirmed: true }) }, "The label is right"),
    );
  }
  if (card.earlier_label) {
    buttons.push(make("button", { className: "keep", onclick: () => relabel([tile], card.earlier_label) }, `It is still ${card.earlier_label}`));
  }
  const enlarge = make("button", { className: "enlarge", ariaLabel: `Enlarge ${card.name}`, onclick: inspectIt }, picture(card, "small"));
  tile.element = make("div", { className: "tile" }, enlarge, make("span", { className: "hint" }, card.name), ...buttons, make("output"));
  return tile;
}

const isWaitingForLabel = (tile) => !tile.isGone && tile.shown.label === null;

function render() {
  for (const tile of tiles) {
    const { element, shown } = tile;
    const isSettled = shown.is_confirmed || shown.label === null || shown.label === tile.proposal?.[0];
    element.querySelector(".label").textContent = shown.label ?? (shown.is_skipped ? "Skipped" : "No label");
    for (const button of element.querySelectorAll("button")) {
      const isOver = button.matches(".accept, .right") ? isSettled : button.matches(".keep") && !isWaitingForLabel(tile);
      button.disabled = tile.isGone || isOver;
    }
    const output = element.querySelector("output");
    output.textContent = noteOf(tile);
    output.className = tile.isGone || tile.note === "Not saved" ? "error" : "";
  }
  showBar();
}

function noteOf(tile) {
  if (tile.isGone) return "Moved, changed or removed";
  if (tile.unsaved) return "Saving…";
  return tile.note || (tile.shown.is_confirmed ? "Marked as right" : "");
}

async function relabel(changed, label, flags = {}) {
  const saving = saveLabels(changed.map(({ shown }) => shown), label, flags);
  const wanted = changed.map((tile) => {
    const own = typeof label === "function" ? label(tile.shown) : label;
    tile.shown = { ...tile.shown, label: own, is_skipped: false, is_confirmed: Boolean(flags.is_confirmed) };
    tile.unsaved += 1;
    return tile.shown;
  });
  render();
  const { saved: savedIds } = await saving;
  changed.forEach((tile, position) => {
    const isSaved = savedIds.includes(tile.card.id);
    if (isSaved) tile.card = wanted[position];
    tile.unsaved -= 1;
    if (!tile.unsaved) tile.shown = tile.card;
    if (!isSaved) tile.note = "Not saved";
    else tile.note = flags.is_confirmed ? "" : "Saved";
  });
  render();
}

function inspect(tile) {
  const { shown } = tile;
  inspected = { tile, shown };
  // A new element, since the old one would go on showing the last photo while this one loads.
  $("inspected").replaceWith(make("img", { id: "inspected", src: pictureAddress(shown, "large"), alt: shown.name }));
  $("inspected").style.backgroundImage = `url(${pictureAddress(shown, "small")})`;
  $("inspected-name").textContent = shown.name;
  $("inspected-label").replaceChildren(...(shown.label === null ? ["It has no label."] : ["Its label is ", make("b", {}, shown.label), "."]));
  $("unlabel").textContent = shown.is_skipped ? "Suggest it again" : "Remove the label";
  $("unlabel").hidden = shown.label === null && !shown.is_skipped;
  resetPicker();
  $("inspector").showModal();
}

function decideOnInspected(label, flags) {
  $("inspector").close();
  // The label that the dialog showed goes to the server, which refuses the change if another tab has given a new one.
  inspected.tile.shown = inspected.shown;
  relabel([inspected.tile], label, flags);
}

// Whether a tile is still in the list that it was loaded from. The next page starts after those that are.
function stillBelongs({ shown, proposal, isGone }) {
  if (isGone) return false;
  if (part === "doubted") return !shown.is_confirmed && shown.label !== null && shown.label !== proposal[0];
  if (part === "skipped") return shown.is_skipped;
  if (part === "replaced") return shown.label === null;
  return shown.label !== null && [null, shown.label].includes(className);
}

function turnPage(direction) {
  if (isLoading) return;
  start = direction === "next" ? start + tiles.filter(stillBelongs).length : Math.max(0, start - PAGE);
  loading(load());
}

async function load() {
  const ownLoad = ++latestLoad;
  const showText = (text) => $("reviewed").replaceChildren(make("p", { className: "empty" }, text));
  tiles = [];
  isLoading = true;
  showText(part === "doubted" ? "Checking the labels…" : "Loading…");
  showBar();
  try {
    await saved();
    if (!classNames().includes(className)) className = null;
    const page = await ask("review", { part, name: className, start, count: PAGE });
    if (ownLoad !== latestLoad) return;
    start = page.start;
    tiles = page.items.map(tileOf);
    if (tiles.length) $("reviewed").replaceChildren(...tiles.map(({ element }) => element));
    else showText(PARTS[part].none);
    $("reviewed").scrollTop = 0;
    showPager($("review-pager"), page, turnPage);
    if (part === "doubted") showDoubtedCount(page.total);
    render();
  } catch (error) {
    if (ownLoad === latestLoad) showText("The photos could not be loaded.");
    throw error;
  } finally {
    if (ownLoad === latestLoad) isLoading = false;
  }
}

export function choosePart(name, ofClass = null) {
  part = name;
  className = ofClass;
  start = 0;
}

export async function open() {
  await load();
  countDoubted();
}

export async function refresh() {
  showBar();
  if (isLoading) return;
  if (!tiles.length || (className !== null && !classNames().includes(className))) {
    loading(open()); // It may wait for a fit, and other views' refreshes must not wait for that.
    return;
  }
  await saved();
  const changesAsked = shared.changesAsked;
  const shown = tiles;
  const cards = await ask("cards", { ids: shown.map(({ card }) => card.id) });
  if (changesAsked !== shared.changesAsked) return refresh(); // The answer is out of date already.
  const fresh = new Map(cards.map((card) => [card.id, card]));
  for (const tile of shown) {
    const card = fresh.get(tile.card.id);
    tile.isGone = !card;
    if (card && card.label !== tile.card.label) tile.note = "";
    if (card) Object.assign(tile, { card, shown: card });
  }
  render();
  countDoubted();
}

export const afterUndo = open;

const resetPicker = attachPicker($("inspected-class"), (name, mayBeNew) => decideOnInspected(name, { may_add_class: mayBeNew }));
$("unlabel").onclick = () => decideOnInspected(null);
$("keep-all").onclick = () => relabel(tiles.filter(isWaitingForLabel), (card) => card.earlier_label);
$("review-class").onchange = () => {
  choosePart("labels", $("review-class").value || null);
  loading(load());
};
for (const name of Object.keys(PARTS)) {
  partButton(name).onclick = () => {
    choosePart(name);
    loading(load());
  };
}
