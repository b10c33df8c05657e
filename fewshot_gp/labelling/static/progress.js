// The top of the sidebar: the accuracy's interval, its curve, and the counts.
import { $, make, number } from "../shared/dom.js";
import { onStatus } from "./server.js";

const MOST_NAMED = 3;

// Return why the model is uncalibrated, or nothing if it is calibrated.
export function whyUncalibrated({ calibrated, classes, labelled }) {
  if (calibrated || classes.length < 2) return "";
  if (!labelled) return "Uncalibrated: with no labels, this rests on the class names alone.";
  const empty = classes.filter(({ count }) => !count).map(({ name }) => name);
  const more = empty.length > MOST_NAMED ? ` and ${number(empty.length - MOST_NAMED)} more` : "";
  return `Uncalibrated until every class has a label. Label or delete: ${empty.slice(0, MOST_NAMED).join(", ")}${more}.`;
}

function advice(status) {
  if (status.failure) return { text: status.failure, kind: "error" };
  if (status.classes.length < 2) return { text: "Add two classes or more." };
  if (!status.calibrated) return { text: whyUncalibrated(status) };
  if (!status.interval) return { text: "" };
  if (status.stopped_helping) {
    return { text: "More labels have stopped helping. This is a good time to save the results.", kind: "enough" };
  }
  const skipped = status.skipped ? " Its low end takes skipped photos for a class that has no name yet." : "";
  return { text: `A 90% interval. Answers in the Label view narrow it.${skipped}` };
}

function shape(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.textContent = text;
  return element;
}

function showCurve(curve) {
  const most = Math.max(10, curve.at(-1)?.[0] ?? 0);
  const x = (count) => 34 + (224 * count) / most;
  const y = (share) => 86 - 80 * share;
  const upper = curve.map(([count, , high]) => [x(count), y(high)]);
  const lower = curve.map(([count, low]) => [x(count), y(low)]);
  $("curve").replaceChildren(
    ...[0, 0.5, 1].flatMap((share) => [
      shape("line", { x1: x(0), x2: x(most), y1: y(share), y2: y(share) }),
      shape("text", { x: 29, y: y(share) + 3, "text-anchor": "end" }, `${100 * share}%`),
    ]),
    shape("polygon", { points: [...upper, ...lower.reverse()].join(" ") }),
    shape("text", { x: x(0), y: 100 }, "0"),
    shape("text", { x: x(most), y: 100, "text-anchor": "end" }, `${number(most)} labels`),
  );
}

onStatus((status) => {
  const [low, high] = status.interval ?? [];
  const rounded = `${Math.floor(100 * low + 1e-6)}% to ${Math.ceil(100 * high - 1e-6)}%`;
  $("interval").textContent = status.interval ? rounded : "–";
  $("interval").classList.toggle("stale", !status.is_current);
  const { text, kind = "" } = advice(status);
  $("advice").textContent = text;
  $("advice").className = `hint ${kind}`;
  const skipped = status.skipped ? `, ${number(status.skipped)} skipped` : "";
  $("counts").replaceChildren(make("b", {}, number(status.labelled)), ` of ${number(status.total)} labelled${skipped}`);
  showCurve(status.curve);
});
