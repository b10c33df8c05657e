// The Grid view: many photos of one class, to confirm at once. All of its tiles fit on the screen.
import { leaveOut, saveLabels } from "./actions.js";
import { $, make, percent, picture, showList } from "../shared/dom.js";
import { say } from "./messages.js";
import { ask, classNames, loading, saved, shared } from "./server.js";

const TILES = 18;
// Tiles that appear in place of others cannot be confirmed sooner than this, since nobody can have checked them.
const LOOKING_MILLISECONDS = 1000;

let name; // The class in the heading. The tiles are always of this class.
let tiles = [];
let isReady = false;
let latestLoad = 0;
const leftOut = new Set(); // The server keeps these too. This copy counts even if saving there has failed.

const keyOf = (card) => `${card.id} ${name}`;
const chosen = () => tiles.filter((tile) => !tile.whyNot && !leftOut.has(keyOf(tile.card))).map(({ card }) => card);

function render() {
  for (const { card, element, whyNot } of tiles) {
    const isLeftOut = leftOut.has(keyOf(card));
    const share = card.guesses.find(([guess]) => guess === name)?.[1] ?? 0;
    const caption = card.rare_class?.[0] === name ? `${percent(card.rare_class[1])} by itself` : percent(share);
    element.disabled = Boolean(whyNot);
    element.ariaPressed = String(!whyNot && !isLeftOut);
    element.lastChild.textContent = whyNot || (isLeftOut ? "not this class" : caption);
  }
  $("confirm-text").textContent = tiles.length && !chosen().length ? "Show more" : `Confirm ${chosen().length || ""}`;
  $("confirm").classList.toggle("waiting", !isReady);
}

function showClasses() {
  showList($("grid-class"), classNames(), (own) => own, (own) => new Option(own, own));
  $("grid-class").value = name ?? "";
}

function clear(text) {
  tiles = [];
  isReady = false;
  $("tiles").replaceChildren(make("p", { className: "empty" }, text));
  render();
}

function tileOf(card) {
  const element = make("button", { className: "tile", onclick: () => toggle(card) }, picture(card, "small"), make("span"));
  return { card, element, whyNot: "" };
}

function toggle(card) {
  const isLeftOut = !leftOut.delete(keyOf(card));
  if (isLeftOut) leftOut.add(keyOf(card));
  render();
  leaveOut(card, name, isLeftOut);
}

// Show the next tiles of the class. `isAskedFor` says that the user has chosen the class, and so expects them.
async function load(isAskedFor) {
  const ownLoad = ++latestLoad;
  clear("Loading…");
  await saved();
  if (ownLoad !== latestLoad) return;
  if (!classNames().includes(name)) name = classNames()[0];
  showClasses();
  if (classNames().length < 2) return clear("Add two classes or more first.");
  sessionStorage.setItem(`grid ${shared.pile.id}`, name);
  const fits = shared.status.fits;
  let cards;
  try {
    cards = await ask("grid", { name, count: TILES });
  } catch (error) {
    if (ownLoad === latestLoad) clear("The photos could not be loaded.");
    throw error;
  }
  const loaded = cards.map(tileOf);
  // A picture that does not load was not seen, and so cannot be confirmed.
  await Promise.all(loaded.map((tile) => tile.element.firstChild.decode().catch(() => (tile.whyNot = "cannot be shown"))));
  if (ownLoad !== latestLoad) return;
  if (!loaded.length && fits !== shared.status.fits) return load(isAskedFor);
  if (!loaded.length) return clear(shared.status.is_current ? "The model takes no other image for this class." : "The model is being fitted…");
  tiles = loaded;
  $("tiles").replaceChildren(...tiles.map(({ element }) => element));
  render();
  if (!isAskedFor) await new Promise((resolve) => setTimeout(resolve, LOOKING_MILLISECONDS));
  if (ownLoad !== latestLoad) return;
  isReady = true;
  render();
}

function confirm() {
  if (!isReady) {
    say("Nothing was confirmed. Look at the photos first.", true);
    return;
  }
  if (chosen().length) saveLabels(chosen(), name);
  loading(load(false));
}

export function open() {
  name ??= sessionStorage.getItem(`grid ${shared.pile.id}`);
  return load(true);
}

// The tiles stay where they are, so that what the user has checked is what gets confirmed.
export async function refresh() {
  if (!classNames().includes(name)) return load(false);
  showClasses();
  if (!tiles.length) return $("tiles").textContent === "Loading…" ? undefined : load(false);
  await saved();
  const changesAsked = shared.changesAsked;
  const shown = tiles;
  const cards = await ask("cards", { ids: shown.map(({ card }) => card.id) });
  if (shown !== tiles || changesAsked !== shared.changesAsked) return refresh(); // The answer is out of date already.
  const fresh = new Map(cards.map((card) => [card.id, card]));
  for (const tile of shown) {
    const card = fresh.get(tile.card.id);
    if (!card) tile.whyNot = "moved or changed";
    else if (card.label !== null) tile.whyNot = "labelled elsewhere";
    else if (card.left_out_of.includes(name)) leftOut.add(keyOf(card));
  }
  render();
}

// Forget a click on a tile that has been undone.
export function unclick({ id, name: ofClass, isLeftOut }) {
  if (isLeftOut) leftOut.delete(`${id} ${ofClass}`);
  else leftOut.add(`${id} ${ofClass}`);
  render();
}

export function afterUndo(entry) {
  const isOnScreen = entry.tile?.name === name && tiles.some(({ card }) => card.id === entry.tile.id);
  return isOnScreen ? refresh() : load(false);
}

export function onKey(key) {
  if (key === "enter") confirm();
  return key === "enter";
}

$("confirm").onclick = confirm;
$("grid-class").onchange = () => {
  name = $("grid-class").value;
  $("grid-class").blur();
  loading(load(true));
};
