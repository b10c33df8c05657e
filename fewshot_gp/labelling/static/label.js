// The Label view: the suggested photos, one at a time.
// The next ones are loaded ahead, so a key shows the next photo at once while its label is still being saved.
import { saveLabels } from "./actions.js";
import { $, make, percent, picture, showList } from "../shared/dom.js";
import { say } from "./messages.js";
import { attachPicker } from "./picker.js";
import { ask, busy, classNames, loading, refreshStatus, saved, shared } from "./server.js";

const BATCH = 8;
const FEWEST_WAITING = 6;
const LARGE_AHEAD = 3;
const LIKELIEST_WITHOUT_DIGIT = 4;
// When a photo is swapped without the user's doing, a key within this time was meant for the one before.
const REACTION_MILLISECONDS = 700;
// Two clicks within this time are a double click, and the second is not for the photo that the first brought up.
const DOUBLE_CLICK_MILLISECONDS = 400;

let lineup = []; // The photo on the screen, and then those that come next.
let isExhausted = false;
let isSwapped = false;
let shownGuess = {};
let lastClick = -Infinity;
let filling = null;
const beingSaved = new Set();
let decidedSinceAsking = new Set();

const current = () => lineup[0]?.card;
const isTyping = () => document.activeElement === $("other-class") && $("other-class").value !== "";
const isOpen = (card) => card.label === null && !card.is_skipped;
const isLoaded = (image) => Boolean(image?.complete && image.naturalWidth);
const guessesOf = (card) => (card?.guesses ?? []).filter(([name]) => classNames().includes(name));

function entryOf(card) {
  const entry = { card, small: null, large: null, isBroken: false };
  load(entry, "small");
  return entry;
}

function load(entry, size) {
  if (entry[size]) return;
  entry[size] = picture(entry.card, size);
  const loaded = entry[size].decode().catch(() => (entry.isBroken = true));
  busy(loaded).then(render);
}

function fill() {
  if (filling) return filling;
  decidedSinceAsking = new Set(beingSaved);
  const pending = [...lineup.map(({ card }) => card.id), ...beingSaved];
  const added = ask("suggest", { count: BATCH, pending }).then((cards) => {
    const known = new Set([...lineup.map(({ card }) => card.id), ...decidedSinceAsking]);
    lineup.push(...cards.filter(({ id }) => !known.has(id)).map(entryOf));
    isExhausted = !cards.length;
  });
  filling = added.finally(() => (filling = null)).then(() => {
    render();
    if (!lineup.length && !isExhausted) return fill();
  });
  return filling;
}

function render() {
  lineup.slice(0, LARGE_AHEAD).forEach((entry) => load(entry, "large"));
  showPhoto(lineup[0]);
  showList($("next"), lineup.slice(1), ({ card }) => card.id, ({ card }) => picture(card, "small"));
  showChoices(current());
}

function showPhoto(entry) {
  const image = [entry?.large, entry?.small].find(isLoaded);
  $("name").textContent = entry?.card.name ?? "";
  if (image) {
    image.id = "picture";
    if (!image.isConnected) $("frame").replaceChildren(image);
    return;
  }
  let text = "Loading…";
  if (entry?.isBroken) text = "This photo cannot be shown. It may have been moved or removed.";
  if (!entry && isExhausted) text = "Every image is labelled or skipped.";
  $("frame").replaceChildren(make("p", { className: "empty" }, text));
}

function showChoices(card) {
  const shares = new Map(guessesOf(card));
  const likeliest = [...shares.keys()].slice(0, LIKELIEST_WITHOUT_DIGIT);
  const { classes } = shared.status;
  const isLikely = (name) => likeliest.includes(name) || name === card?.rare_class?.[0];
  const withDigit = classes.filter(({ digit }) => digit);
  const offered = [...withDigit, ...classes.filter(({ name, digit }) => !digit && isLikely(name))];
  const lead = likeliest.slice(0, 1).map((name) => ({ name, digit: "Enter" }));
  const hasGuessChanged = card && shownGuess.id === card.id && shownGuess.name && shownGuess.name !== likeliest[0];
  if (hasGuessChanged) noteSwap();
  shownGuess = { id: card?.id, name: likeliest[0] };

  function update(button, { name, digit }) {
    button.querySelector("kbd").textContent = digit;
    button.querySelector(".number").textContent = shares.has(name) ? percent(shares.get(name)) : "";
    button.style.setProperty("--share", `${100 * (shares.get(name) ?? 0)}%`);
  }
  showList($("guess"), lead, ({ name }) => name, choiceButton, update);
  showList($("choices"), offered, ({ name }) => name, choiceButton, update);
  $("question").textContent = question(card, lead.length > 0);
  $("panel").hidden = !card && isExhausted;
}

function choiceButton({ name }) {
  const parts = [make("kbd"), make("span", { className: "name" }, name), make("span", { className: "number" })];
  return make("button", { className: "choice", onclick: (event) => clicked(event, name) }, ...parts);
}

function question(card, hasGuess) {
  if (card && card.label !== null) return `This has been labelled ${card.label} elsewhere`;
  if (card?.rare_class) return `The model's guess, but it may be ${card.rare_class[0]}, which is rare in this pile`;
  if (hasGuess) return "The model's guess";
  return classNames().length ? "Which class is it?" : "Name this image's class to begin";
}

function clicked(event, label, flags) {
  const isDoubleClick = event.detail > 1 && event.timeStamp - lastClick < DOUBLE_CLICK_MILLISECONDS;
  lastClick = event.timeStamp;
  if (isDoubleClick) say("The second click of a double click is not used, since the photo had changed.", true);
  else give(label, flags);
}

// Save a decision on the photo that is on the screen, and show the next. Return false if there was none to decide on.
function give(label, flags = {}) {
  const [entry] = lineup;
  if (!entry || isSwapped || !($("picture") || flags.is_skipped)) {
    say(entry || !isExhausted ? "Nothing was saved, since the photo or its guess had only just changed." : "No photo is left.", true);
    return false;
  }
  lineup.shift();
  const card = { ...entry.card, label: null };
  beingSaved.add(card.id);
  decidedSinceAsking.add(card.id);
  saveLabels([card], label, { ...flags, is_suggested: true }, card).then(({ error }) => {
    beingSaved.delete(card.id);
    if (error && isTyping()) {
      lineup.splice(1, 0, entryOf(card));
      render();
    } else if (error) {
      bringBack(card);
      noteSwap();
    }
  });
  render();
  if (lineup.length <= FEWEST_WAITING) loading(fill());
  return true;
}

function noteSwap() {
  isSwapped = true;
  busy(new Promise((resolve) => setTimeout(resolve, REACTION_MILLISECONDS))).then(() => (isSwapped = false));
}

// Show a card again, with the guess that it had.
export function bringBack(card) {
  lineup = [entryOf(card), ...lineup.filter((entry) => entry.card.id !== card.id)];
  render();
}

// Take a card away again, since its label could not be undone.
export function withdraw(card) {
  if (current()?.id === card.id) noteSwap();
  lineup = lineup.filter((entry) => entry.card.id !== card.id);
  render();
}

// Get the newest guesses, and drop the photos that are gone or have been labelled elsewhere.
async function freshen(isOnScreen) {
  await saved();
  const changesAsked = shared.changesAsked;
  const asked = new Set(lineup);
  const cards = await ask("cards", { ids: lineup.map(({ card }) => card.id) });
  if (changesAsked !== shared.changesAsked) return freshen(true); // The answer is out of date already.
  const fresh = new Map(cards.map((card) => [card.id, card]));
  const onScreen = isOnScreen ? lineup[0] : null;
  lineup = lineup.flatMap((entry) => {
    const card = fresh.get(entry.card.id);
    // The text that is being typed is for this photo, and must not land on the next.
    if (!asked.has(entry) || (entry === onScreen && !card && isTyping())) return [entry];
    if (!card || (entry !== onScreen && !isOpen(card))) return [];
    if (entry === onScreen) card.guesses = steadyGuesses(entry.card, card);
    return [entry.isBroken ? entryOf(card) : Object.assign(entry, { card })];
  });
  if (onScreen && current()?.id !== onScreen.card.id) {
    say(`${onScreen.card.name} has been moved, changed or removed.`, true);
    noteSwap();
  }
  render();
  if (lineup.length <= FEWEST_WAITING) await fill();
}

// The guess on the screen never changes, or Enter could save one that the user has not seen.
function steadyGuesses(shown, fresh) {
  const lead = guessesOf(shown)[0]?.[0];
  return lead === undefined || lead === fresh.guesses[0]?.[0] ? fresh.guesses : shown.guesses;
}

export function open() {
  const shown = current();
  render();
  return freshen(false).then(() => shown && shown.id !== current()?.id && noteSwap());
}

export function refresh() {
  render();
  return freshen(true);
}

export const afterUndo = refresh;

async function giveByDigit(digit) {
  const classOfDigit = () => shared.status.classes.find((own) => own.digit === digit)?.name;
  const card = current();
  if (classOfDigit() === undefined) {
    // The class may be so new that this tab has not heard of it.
    await saved();
    await refreshStatus();
  }
  if (classOfDigit() === undefined) say(`No class has the digit ${digit}.`, true);
  else if (card?.id !== current()?.id) say(`The digit ${digit} was not used, since the photo had changed.`, true);
  else give(classOfDigit());
}

// Move the focus to the field for a class's name, which then holds `text`.
export function startTyping(text = "") {
  $("other-class").value = text;
  $("other-class").focus();
}

// Act on a key, and return whether it is one of this view's.
export function onKey(key) {
  if (key === "enter") {
    const guess = guessesOf(current())[0]?.[0];
    if (guess !== undefined || !current()) give(guess);
    else say("There is no guess for this photo yet. Press a digit, or type a class.", true);
  } else if (key === "s") {
    give(null, { is_skipped: true });
  } else if (key === "/") {
    startTyping();
  } else if (/^\d$/.test(key)) {
    loading(giveByDigit(key));
  } else {
    return false;
  }
  return true;
}

$("skip").onclick = (event) => clicked(event, null, { is_skipped: true });
attachPicker($("other-class"), (name, mayBeNew) => {
  const isGiven = give(name, { may_add_class: mayBeNew });
  if (isGiven) $("other-class").blur();
  return isGiven;
});
