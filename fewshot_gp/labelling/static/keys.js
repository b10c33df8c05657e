// The keyboard: which presses are shortcuts, which begin a class's name, and which were slips.
import { say } from "./messages.js";
import { busy } from "./server.js";

// A key that comes again within this time has bounced. Nobody can have looked at the next photo meanwhile.
const BOUNCE_MILLISECONDS = 120;
// S and U wait this long for another letter, since "sparrow" must neither skip a photo nor label the next as "parrow".
const NEXT_LETTER_MILLISECONDS = 350;
const LETTER_SHORTCUTS = ["s", "u"];

// `page.view()` is the view on the screen. It may have `onKey` and `startTyping`. `page.undo()` undoes.
export function listenToKeys(page) {
  let previous = { key: "", time: -Infinity };
  let waiting = null;

  function act(key) {
    if (key !== "u") return Boolean(page.view().onKey?.(key));
    page.undo();
    return true;
  }

  // Stop waiting for a second letter, and return the first as it was typed.
  function takeWaiting() {
    const letter = waiting?.letter ?? "";
    waiting = null;
    return letter;
  }

  function actOnWaiting() {
    if (waiting) act(takeWaiting().toLowerCase());
  }

  function onLetter(event, key) {
    const isShortcut = LETTER_SHORTCUTS.includes(key) && [undefined, key].includes(waiting?.letter.toLowerCase());
    if (!isShortcut) {
      page.view().startTyping(takeWaiting()); // The browser then types this letter into the field.
      return;
    }
    event.preventDefault();
    actOnWaiting();
    const own = (waiting = { letter: event.key });
    const pause = new Promise((resolve) => setTimeout(resolve, NEXT_LETTER_MILLISECONDS));
    busy(pause.then(() => waiting === own && actOnWaiting()));
  }

  function onShortcut(event, key, hasBounced) {
    const isForAButton = event.target.matches("button") && (key === "enter" || key === " ");
    const decides = key === "enter" || /^\d$/.test(key);
    if (event.repeat && (isForAButton || decides || key.length === 1)) {
      event.preventDefault(); // A key that is held down would label photos that nobody has seen.
    } else if (page.view().startTyping && /^\p{L}$/u.test(key)) {
      onLetter(event, key);
    } else if (key !== "shift") {
      actOnWaiting();
      if (isForAButton) return;
      if (decides && hasBounced) say("The key came twice at once, so the second press was not used.", true);
      else if (act(key)) event.preventDefault();
    }
  }

  // This listens before the fields do, since a field that takes Enter gives up the focus.
  function onKeyDown(event) {
    const key = event.key.toLowerCase();
    const hasBounced = key === previous.key && event.timeStamp - previous.time < BOUNCE_MILLISECONDS;
    previous = { key, time: event.timeStamp };
    if (key === "enter" || /^\d$/.test(key)) busy(new Promise((resolve) => setTimeout(resolve, BOUNCE_MILLISECONDS)));
    if (!page.view() || document.querySelector("dialog[open]")) return;
    if (event.target.matches("input, select")) {
      if (key === "escape") event.target.blur();
    } else if (!event.ctrlKey && !event.metaKey && !event.altKey) {
      onShortcut(event, key, hasBounced);
    } else if (key === "z" && !event.altKey && !event.shiftKey && !event.repeat) {
      event.preventDefault();
      actOnWaiting();
      page.undo();
    }
  }

  document.addEventListener("keydown", onKeyDown, true);
  document.addEventListener("pointerdown", actOnWaiting, true);
  // After a click with the mouse, Enter belongs to the view again.
  document.addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur(), true);
}
