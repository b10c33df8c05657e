// The foot of the page: the last thing that happened, and the problems that stay until they are mended or dismissed.
import { $, make, showList } from "../shared/dom.js";

const problems = new Map();

// Say what has just happened. It stays until the next message.
export function say(text, isWarning = false) {
  $("message").textContent = text;
  $("message").className = isWarning ? "error" : "";
}

// Show a problem under a key, or with no text take it away. `buttons` maps captions to what they do.
export function showProblem(key, text, buttons = {}) {
  if (text) problems.set(key, { key, text, buttons });
  else problems.delete(key);
  showList($("problems"), [...problems.values()], (problem) => problem.key + problem.text, banner);
}

// Tell of something that failed. It stays on the page until the user has dismissed it.
export function reportFailure(text) {
  say("");
  showProblem(text, text, { Dismiss: () => showProblem(text, "") });
}

export function banner({ text, buttons }) {
  const elements = Object.entries(buttons).map(([caption, onclick]) => make("button", { onclick }, caption));
  return make("li", {}, make("span", {}, text), ...elements);
}
