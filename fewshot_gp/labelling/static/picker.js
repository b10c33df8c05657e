// A text field that offers the classes which match what is typed. Only Enter or a click picks one.
import { pendingClasses } from "./actions.js";
import { make } from "../shared/dom.js";
import { classNames } from "./server.js";

export const tidy = (text) => text.normalize("NFC").trim().replace(/\s+/g, " ");

// Return the options for some text, the one that Enter picks first.
function optionsFor(text, names, mayAddClass) {
  const typed = text.toLowerCase();
  const matching = names.filter((name) => name.toLowerCase().includes(typed));
  const same = matching.filter((name) => name.toLowerCase() === typed).sort((a, b) => (b === text) - (a === text));
  const starting = matching.filter((name) => name.toLowerCase().startsWith(typed) && !same.includes(name));
  // These come after the new class, or typing "ripe" would pick "unripe".
  const containing = matching.filter((name) => !name.toLowerCase().startsWith(typed));
  const known = (name) => ({ name, isNew: false });
  const created = mayAddClass && text && !same.length ? [{ name: text, isNew: true }] : [];
  return [...same.map(known), ...starting.map(known), ...created, ...containing.map(known)];
}

// Turn an input into a picker, and return a function that empties it.
// `onPick` gets the name, and whether the server may not know it yet. If it returns false, the text stays.
export function attachPicker(input, onPick, { mayAddClass = true, without = () => null } = {}) {
  const list = make("ul", { id: `${input.id}-options`, role: "listbox" });
  input.parentElement.append(list);
  input.role = "combobox";
  input.setAttribute("aria-controls", list.id);
  let options = [];
  let active = -1;

  function offer() {
    const text = tidy(input.value);
    const names = [...new Set([...classNames(), ...pendingClasses])].filter((name) => name !== without());
    options = optionsFor(text, names, mayAddClass);
    list.replaceChildren(...options.map(optionElement));
    highlight(text ? 0 : -1);
  }

  function optionElement(option, position) {
    const text = option.isNew ? `New class “${option.name}”` : option.name;
    const element = make("li", { id: `${list.id}-${position}`, role: "option", onclick: () => pick(option) }, text);
    element.classList.toggle("new", option.isNew);
    return element;
  }

  function highlight(position) {
    active = Math.min(position, options.length - 1);
    [...list.children].forEach((element, own) => (element.ariaSelected = String(own === active)));
    input.setAttribute("aria-activedescendant", list.children[active]?.id ?? "");
    list.children[active]?.scrollIntoView({ block: "nearest" });
  }

  function pick({ name, isNew }) {
    if (onPick(name, isNew || pendingClasses.has(name)) !== false) reset();
  }

  function reset() {
    input.value = "";
    offer();
  }

  list.onmousedown = (event) => event.preventDefault(); // The field keeps the focus, so the list stays open.
  input.oninput = offer;
  input.onfocus = offer;
  input.onkeydown = (event) => {
    if (event.isComposing) return;
    if (event.key === "ArrowDown") highlight(active + 1);
    else if (event.key === "ArrowUp") highlight(Math.max(active - 1, 0));
    else if (event.key !== "Enter") return;
    else if (options[active]) pick(options[active]);
    event.preventDefault();
  };
  return reset;
}
