// One photo with its answer, and the controls that correct it.
import { make } from "../shared/dom.js";

export function cardOf(card, model, onChange) {
  const name = make("p", { className: "hint" }, card.name);
  if (card.error) return make("li", {}, make("h2", { className: "error" }, "Unreadable"), name, make("p", {}, card.error));

  const checked = make("input", { type: "checkbox", checked: card.checked, ariaLabel: `Checked: ${card.name}` });
  checked.onchange = () => {
    card.checked = checked.checked;
    onChange();
  };
  const correct = (labels) => {
    card.labels = labels;
    checked.checked = true;
    checked.onchange();
  };
  return make(
    "li",
    { className: card.doubtful ? "doubtful" : "" },
    make("img", { src: card.picture, alt: "" }),
    make("h2", {}, card.headline),
    name,
    ...card.reasons.map((reason) => make("p", { className: "why" }, reason)),
    make("div", { className: "choices", role: "group", ariaLabel: `The label of ${card.name}` }, ...(model.multi_label ? boxes : field)(card, model, correct)),
    make("label", { className: "checked" }, checked, "I have checked this"),
  );
}

// A field that offers the classes, and takes a new one too.
function field(card, model, correct) {
  const input = make("input", { value: card.labels[0], ariaLabel: `The label of ${card.name}`, maxLength: 200, autocomplete: "off" });
  input.setAttribute("list", "classes");
  // A browser offers only the classes that match the text, so the field is emptied while it has the focus.
  input.onfocus = () => {
    input.placeholder = card.labels[0];
    input.value = "";
  };
  input.onchange = () => {
    const typed = input.value.trim();
    if (typed) correct([model.classes.find((name) => name.toLowerCase() === typed.toLowerCase()) ?? typed]);
  };
  input.onblur = () => (input.value = card.labels[0]);
  return [input];
}

function boxes(card, model, correct) {
  const given = (name) => card.labels.includes(name);
  return model.classes.toSorted((first, second) => given(second) - given(first)).map((name) => {
    const box = make("input", { type: "checkbox", checked: given(name) });
    box.onchange = () => correct(box.checked ? [...card.labels, name] : card.labels.filter((other) => other !== name));
    return make("label", {}, box, name);
  });
}
