// The changes that a user makes, and this tab's history of them for undo.
import { $, counted } from "../shared/dom.js";
import { reportFailure, say } from "./messages.js";
import { ask, enqueue, shared } from "./server.js";

const MOST_UNDONE = 200;
const MOST_REASONS = 3;

// Classes that have been typed, and that the server has not answered yet.
export const pendingClasses = new Set();

// Each entry has `what` it did, the server's `step` once it is saved, and the Label view's `card` or the grid's `tile`.
let history = [];

export function restoreHistory() {
  history = JSON.parse(sessionStorage.getItem(`history ${shared.pile.id}`) ?? "[]");
  showHistory();
}

function showHistory() {
  history = history.slice(-MOST_UNDONE);
  sessionStorage.setItem(`history ${shared.pile.id}`, JSON.stringify(history.filter(({ step }) => step)));
  $("undo").disabled = !history.length;
  $("undo").title = history.length ? `Undo: ${history.at(-1).what}` : "";
}

// Queue a change that can be undone. It resolves to the server's answer, or to `{ error }` once that has been shown.
function change(path, body, entry, newClass = null) {
  const seen = shared.status.step;
  history.push(entry);
  showHistory();
  if (newClass) pendingClasses.add(newClass);
  say("Saving…");
  return enqueue(async () => {
    try {
      const answer = await ask(path, { ...body, seen });
      entry.step = answer.step;
      const reasons = Object.values(answer.refused ?? {});
      if (reasons.length) {
        const what = answer.step ? `${counted(reasons.length, "photo")} of ${entry.what}` : entry.what;
        reportFailure(`Not saved: ${what}. ${reasons.slice(0, MOST_REASONS).join(" ")}`);
      } else {
        say(`Saved: ${entry.what}`);
      }
      return answer;
    } catch (error) {
      reportFailure(`Not saved: ${entry.what}. ${error.message}`);
      return { error };
    } finally {
      pendingClasses.delete(newClass);
      history = history.filter((other) => other !== entry || entry.step);
      showHistory();
    }
  });
}

// Give cards a label, or with null take theirs away. It resolves to the ids that were `saved`, and to any `error`.
// `label` may be a function of the card. `flags` are `is_skipped`, `is_confirmed`, `is_suggested` and `may_add_class`.
export async function saveLabels(cards, label, flags = {}, cardToBringBack = null) {
  const labelOf = typeof label === "function" ? label : () => label;
  const changes = cards.map((card) => ({ id: card.id, label: labelOf(card), before: card.label, ...flags }));
  const subject = cards.length === 1 ? cards[0].name : counted(cards.length, "photo");
  const entry = { what: `${subject} ${describe(changes, flags)}`, card: cardToBringBack };
  const answer = await change("label", { changes }, entry, flags.may_add_class ? label : null);
  const saved = answer.error ? [] : changes.map(({ id }) => id).filter((id) => !(id in answer.refused));
  return { saved, error: answer.error };
}

function describe(changes, flags) {
  const labels = new Set(changes.map(({ label }) => label));
  if (flags.is_skipped) return "skipped";
  if (labels.size > 1) return "labelled";
  if (labels.has(null)) return "without a label";
  return `${flags.is_confirmed ? "confirmed " : ""}as ${changes[0].label}`;
}

export const addClass = (name) => change("add-class", { name }, { what: `the class ${name}` }, name);
export const renameClass = (old, name) => change("rename-class", { old, name }, { what: `${old} renamed to ${name}` });

export function mergeClass(old, into) {
  const what = into === null ? `the class ${old} deleted` : `${old} merged into ${into}`;
  return change("merge-class", { old, into }, { what });
}

// Note that a tile was clicked out of a class's grid, or back in.
export function leaveOut(card, name, isLeftOut) {
  const entry = { what: `${card.name} ${isLeftOut ? "is not" : "may be"} ${name}`, tile: { id: card.id, name, isLeftOut } };
  return change("leave-out", { id: card.id, name, is_left_out: isLeftOut }, entry);
}

export const useSavedFile = (id) => change("use-saved-file", { id }, { what: "the labels as the file had them" });

// Take this tab's latest change out of the history, to pass to `undo`.
export function takeLatest() {
  const entry = history.pop();
  showHistory();
  return entry;
}

// Queue the undoing of an entry. It resolves to whether the change is gone.
export function undo(entry) {
  return enqueue(async () => {
    if (!entry.step) return true; // Its save has failed meanwhile.
    try {
      await ask("undo", { step: entry.step });
      say(`Undone: ${entry.what}`);
      return true;
    } catch (error) {
      reportFailure(`Not undone: ${entry.what}. ${error.message}`);
      if (!error.isRefusal) history.push(entry);
      showHistory();
      return false;
    }
  });
}
