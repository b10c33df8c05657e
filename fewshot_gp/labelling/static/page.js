// The frame around the views: switching between them, undo, and the notices.
import { restoreHistory, takeLatest, undo, useSavedFile } from "./actions.js";
import "./classes.js";
import { $, counted, number, showList } from "../shared/dom.js";
import * as grid from "./grid.js";
import { listenToKeys } from "./keys.js";
import * as label from "./label.js";
import { banner, say, showProblem } from "./messages.js";
import "./progress.js";
import "./results.js";
import * as review from "./review.js";
import { ask, loading, onStatus, refreshStatus, shared } from "./server.js";
import { missing, unreadable } from "./tables.js";

// A view can `open`, `refresh` when something has changed elsewhere, and load anew `afterUndo`.
const VIEWS = { label, grid, review, unreadable, missing };
let view = null;
let isViewStale = false;
let isRefreshing = false;

const tabOf = (name) => document.querySelector(`nav [data-view=${name}]`);

function open(name) {
  view = name;
  sessionStorage.setItem(`view ${shared.pile.id}`, name);
  for (const other of Object.keys(VIEWS)) {
    tabOf(other).ariaCurrent = String(other === name);
    $(`view-${other}`).hidden = other !== name;
  }
  showTabs(shared.status);
  return loading(VIEWS[name].open());
}

function showTabs({ left_out: leftOut, unmatched }) {
  for (const [name, caption, count] of [["unreadable", "Unreadable", leftOut], ["missing", "Missing", unmatched]]) {
    tabOf(name).textContent = `${caption} (${number(count)})`;
    tabOf(name).hidden = !count && view !== name;
  }
}

async function undoEntry(entry) {
  if (!entry) return say("There is nothing to undo in this tab.", true);
  // At once, so that the next key is for the photo that the user means to correct.
  if (entry.card) label.bringBack(entry.card);
  const isUndone = await undo(entry);
  if (entry.card && !isUndone) label.withdraw(entry.card);
  if (entry.tile && isUndone) grid.unclick(entry.tile);
  await loading(VIEWS[view].afterUndo(entry));
}

function showNotices(status) {
  const notices = status.notices.map(({ id, text, step, has_overruled: hasOverruled }) => {
    const buttons = step ? { "Undo the edit": () => undoEntry({ step, what: "the edit of the label file" }) } : {};
    if (hasOverruled) buttons["Use the file instead"] = () => useSavedFile(id);
    buttons.Dismiss = () => loading(ask("dismiss", { id }));
    return { key: id, text, buttons };
  });
  if (status.replaced) {
    const text = `Not used until you confirm: ${counted(status.replaced, "label")} whose photo was replaced.`;
    const show = () => {
      review.choosePart("replaced");
      open("review");
    };
    notices.push({ key: text, text, buttons: { Review: show } });
  }
  if (status.folder_problem) notices.push({ key: status.folder_problem, text: status.folder_problem, buttons: {} });
  showList($("notices"), notices, ({ key }) => key, banner);
  const safe = "You can go on labelling: every label is in the journal, and the file will catch up.";
  showProblem("file", status.file_problem && `${status.file_problem} ${safe}`);
}

// Changes may come faster than a view can follow, so one refresh runs at a time, and one more covers all that it missed.
async function refreshView() {
  isViewStale = true;
  if (isRefreshing) return;
  isRefreshing = true;
  while (isViewStale) {
    isViewStale = false;
    await loading(VIEWS[view].refresh());
  }
  isRefreshing = false;
}

onStatus((status, before) => {
  showTabs(status);
  showNotices(status);
  const hasChanged = ["step", "photos", "fits", "is_current"].some((key) => status[key] !== before?.[key]);
  if (view && hasChanged) refreshView();
});

listenToKeys({ view: () => VIEWS[view], undo: () => undoEntry(takeLatest()) });
for (const name of Object.keys(VIEWS)) tabOf(name).onclick = () => open(name);
for (const button of document.querySelectorAll("[data-close]")) button.onclick = () => button.closest("dialog").close();
$("undo").onclick = () => undoEntry(takeLatest());

async function start() {
  shared.pile = await ask("pile");
  $("title").textContent = shared.pile.title;
  document.title = `${shared.pile.title} · fewshot_gp`;
  $("file").textContent = `Each label is saved at once in ${shared.pile.file}`;
  $("out").textContent = `They go to ${shared.pile.out}. Your images are never moved or changed.`;
  restoreHistory();
  await refreshStatus();
  await open(sessionStorage.getItem(`view ${shared.pile.id}`) ?? "label");
}

loading(start());
