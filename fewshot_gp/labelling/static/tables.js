// The views that list the files which are left out, and the label file's rows that have no photo.
import { $, make, showPager } from "../shared/dom.js";
import { ask, loading } from "./server.js";

const PAGE = 100;

function tableView(name, route) {
  let start = 0;

  async function open() {
    const page = await ask(route, { start, count: PAGE });
    start = page.start;
    const rows = page.items.map((cells) => make("tr", {}, ...cells.map((text) => make("td", {}, text))));
    $(name).replaceChildren(...(rows.length ? rows : [make("tr", {}, make("td", {}, "There are none."))]));
    showPager($(`view-${name}`).querySelector(".pager"), page, (direction) => {
      start = Math.max(0, page.start + (direction === "next" ? PAGE : -PAGE));
      loading(open());
    });
  }

  return { open, refresh: open, afterUndo: open };
}

export const unreadable = tableView("unreadable", "left-out");
export const missing = tableView("missing", "unmatched");
