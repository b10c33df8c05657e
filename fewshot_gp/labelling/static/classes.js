// The sidebar's list of classes, and the dialog that renames, merges or deletes one.
import { addClass, mergeClass, renameClass } from "./actions.js";
import { $, counted, make, number, showList } from "../shared/dom.js";
import { attachPicker, tidy } from "./picker.js";
import { classNames, onStatus, shared } from "./server.js";

let edited;

function classRow({ name }) {
  const button = make("button", { ariaLabel: `Rename, merge or delete ${name}`, onclick: () => edit(name) }, "Edit");
  const share = make("span", { className: "share", title: "Its share of all photos, as a 90% interval" });
  return make("li", {}, make("kbd"), make("span", { className: "name" }, name), button, share, make("span", { className: "number" }));
}

function updateRow(row, { name, digit, count }) {
  const share = shared.status.shares.find((own) => own.name === name);
  row.firstChild.textContent = digit;
  row.querySelector(".share").textContent = share ? `${Math.floor(100 * share.low)}–${Math.ceil(100 * share.high)}%` : "";
  row.lastChild.textContent = number(count);
}

function edit(name) {
  edited = name;
  const { count } = shared.status.classes.find((own) => own.name === name);
  $("edited-class").textContent = name;
  $("new-name").value = name;
  $("rename-problem").textContent = "";
  $("delete-class").textContent = count ? `Delete it, with its ${counted(count, "label")}` : "Delete it";
  resetPicker();
  $("class-editor").showModal();
  $("new-name").select();
}

function merge(into) {
  $("class-editor").close();
  mergeClass(edited, into);
}

const resetPicker = attachPicker($("merge-into"), merge, { mayAddClass: false, without: () => edited });
$("delete-class").onclick = () => merge(null);

$("rename").onsubmit = (event) => {
  event.preventDefault();
  const name = tidy($("new-name").value);
  const taken = classNames().find((other) => other !== edited && other.toLowerCase() === name.toLowerCase());
  if (taken || !name) {
    $("rename-problem").textContent = taken ? `There is a class ${taken} already. To merge the two, pick it below.` : "Type a name.";
    return;
  }
  $("class-editor").close();
  if (name !== edited) renameClass(edited, name);
};

$("add").onsubmit = (event) => {
  event.preventDefault();
  const name = tidy($("new-class").value);
  $("new-class").value = ""; // At once, since the next name may be typed before this one is saved.
  if (name) addClass(name);
};

onStatus(({ classes }) => showList($("classes"), classes, ({ name }) => name, classRow, updateRow));
