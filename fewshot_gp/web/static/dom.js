// Building and updating elements. Users' names reach the page as text nodes alone.

export const $ = (id) => document.getElementById(id);

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Show one child for each item, and keep the element of an item that is shown already.
// Replacing a button between the press and the release of the mouse would drop the click.
export function showList(parent, items, keyOf, create, update = () => {}) {
  const keys = items.map((item) => String(keyOf(item)));
  const shown = new Map();
  for (const child of [...parent.children]) {
    if (keys.includes(child.dataset.key)) shown.set(child.dataset.key, child);
    else child.remove();
  }
  items.forEach((item, position) => {
    const element = shown.get(keys[position]) ?? create(item);
    element.dataset.key = keys[position];
    update(element, item);
    if (parent.children[position] !== element) parent.insertBefore(element, parent.children[position] ?? null);
  });
}

export const number = (count) => count.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function percent(share) {
  if (share > 0.995) return ">99%";
  return share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`;
}

export const pictureAddress = (card, size) => `image/${size}/${card.id}`;
export const picture = (card, size) => make("img", { src: pictureAddress(card, size), alt: card.name, title: card.name });

// Show which part of a list is on the page, with buttons that call `go` with "previous" or "next".
export function showPager(element, { start, items, total }, go) {
  const end = start + items.length;
  element.hidden = start === 0 && end >= total;
  element.replaceChildren(
    make("button", { disabled: start === 0, ariaLabel: "Previous page", onclick: () => go("previous") }, "‹"),
    make("span", { className: "number" }, `${number(start + 1)}–${number(end)} of ${number(total)}`),
    make("button", { disabled: end >= total, ariaLabel: "Next page", onclick: () => go("next") }, "›"),
  );
}
