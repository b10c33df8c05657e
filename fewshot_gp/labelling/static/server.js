// Talking to the server. Changes go through one queue, in the order in which the user made them, and none is dropped.
import { reportFailure, showProblem } from "./messages.js";

const POLL_MILLISECONDS = { idle: 1000, fitting: 400 };

// `status` is the server's newest. `changesAsked` counts this tab's changes, so a view can tell that an answer is stale.
export const shared = { pile: null, status: null, changesAsked: 0 };
export const classNames = () => shared.status.classes.map(({ name }) => name);

const listeners = [];
let queue = Promise.resolve();
let queued = 0;
let running = 0;
let pollTimer;

// Call the server, with a POST if there is a body. An error has `isRefusal` set if trying again would not help.
export async function ask(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  let response;
  try {
    response = await fetch(`api/${path}`, body ? post : {});
  } catch {
    throw new Error("The server cannot be reached. Is the command, or the tunnel, still running?");
  }
  const isJson = response.headers.get("Content-Type") === "application/json";
  const content = isJson ? await response.json() : { error: await response.text() };
  if (!response.ok) throw Object.assign(new Error(content.error), { isRefusal: response.status === 409 });
  if (content.status) acceptStatus(content.status);
  return content;
}

// Mark the page as busy until the promise settles. That blocks no input.
export async function busy(promise) {
  running += 1;
  document.body.ariaBusy = "true";
  try {
    return await promise;
  } finally {
    // Whatever was waiting for this may start more work first.
    setTimeout(() => {
      running -= 1;
      document.body.ariaBusy = String(running > 0);
    });
  }
}

// Wait for something that only reads, and show its failure.
export const loading = (promise) => busy(promise).catch((error) => reportFailure(error.message));

// Run `work` after all earlier changes, whether those succeed or fail.
export function enqueue(work) {
  shared.changesAsked += 1;
  queued += 1;
  const result = queue.then(work).finally(() => (queued -= 1));
  queue = Promise.allSettled([result]);
  return busy(result);
}

// Resolve once every change so far has been answered.
export async function saved() {
  while (queued) await queue;
}

export const onStatus = (listener) => listeners.push(listener);

export async function refreshStatus() {
  acceptStatus(await ask("status"));
}

function acceptStatus(status) {
  const before = shared.status;
  if (before && before.sequence > status.sequence) return;
  shared.status = status;
  showProblem("connection", "");
  for (const listener of listeners) listener(status, before);
  pollAfter(status.is_current || status.failure ? POLL_MILLISECONDS.idle : POLL_MILLISECONDS.fitting);
}

function pollAfter(milliseconds) {
  clearTimeout(pollTimer);
  pollTimer = setTimeout(async () => {
    try {
      await refreshStatus();
    } catch (error) {
      showProblem("connection", error.message);
      pollAfter(POLL_MILLISECONDS.idle);
    }
  }, milliseconds);
}

window.addEventListener("focus", () => shared.status && pollAfter(0));
window.addEventListener("beforeunload", (event) => queued && event.preventDefault());
