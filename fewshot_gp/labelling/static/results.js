// The dialog that saves the model, the predictions and the sorted copies.
import { $ } from "../shared/dom.js";
import { whyUncalibrated } from "./progress.js";
import { ask, busy, onStatus, saved, shared } from "./server.js";

const buttons = [...document.querySelectorAll("[data-kind]")];
const failures = new Map();

function noteOf(button) {
  const { kind } = button.dataset;
  const result = shared.status.saved[kind];
  if (button.disabled) return { text: "Saving…" };
  if (failures.has(kind)) return { text: `Not saved. ${failures.get(kind)}`, isBad: true };
  if (!result) return { text: "" };
  if (result.is_current) return { text: [`Saved as ${result.place}`, ...result.remarks].join("\n") };
  return { text: `${result.place} is out of date: the labels, classes or photos have changed since.`, isBad: true };
}

function render() {
  $("uncalibrated").textContent = whyUncalibrated(shared.status);
  for (const button of buttons) {
    const { text, isBad } = noteOf(button);
    const output = button.parentElement.querySelector("output");
    output.textContent = text;
    output.className = isBad ? "error" : "";
  }
}

async function save(button) {
  const { kind } = button.dataset;
  failures.delete(kind);
  button.disabled = true;
  render();
  try {
    await saved();
    await ask("save", { kind });
  } catch (error) {
    failures.set(kind, error.message);
  }
  button.disabled = false;
  render();
}

for (const button of buttons) button.onclick = () => busy(save(button));
$("finish").onclick = () => $("results").showModal();
onStatus(render);
