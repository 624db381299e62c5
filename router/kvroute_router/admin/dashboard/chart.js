import { element } from "./dom.js";

const WIDTH = 380, HEIGHT = 140, LEFT = 48, TOP = 8, BOTTOM = HEIGHT - 20;
const SHORTEST_SPAN_SECONDS = 30;
const STYLES = ["first", "second"];

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function roundUp(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 8, 10].map((step) => step * magnitude).find((top) => top >= value);
}

// `series` maps a label to a key of the points. A null value leaves a gap.
export function drawChart(container, points, series, format, fixedTop) {
  const keys = Object.values(series);
  const top = fixedTop ?? roundUp(Math.max(2, ...points.flatMap((p) => keys.map((key) => p[key] ?? 0))));
  const end = points.at(-1)?.unix_seconds ?? 0;
  const span = Math.max(SHORTEST_SPAN_SECONDS, end - (points[0]?.unix_seconds ?? 0));
  const x = (time) => WIDTH - ((end - time) / span) * (WIDTH - LEFT);
  const y = (value) => BOTTOM - (value / top) * (BOTTOM - TOP);

  const grid = [0, top / 2, top].flatMap((value) => [
    shape("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
    shape("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, format(value)),
  ]);
  const lines = keys.map((key, number) => {
    const steps = points.map((point, index) => {
      if (point[key] === null) return "";
      const command = index && points[index - 1][key] !== null ? "L" : "M";
      return `${command}${x(point.unix_seconds).toFixed(1)} ${y(point[key]).toFixed(1)}`;
    });
    return shape("path", { class: STYLES[number], d: steps.join("") });
  });
  const ago = span < 120 ? `${Math.round(span)} s ago` : `${Math.round(span / 60)} min ago`;
  const labels = Object.keys(series);
  container.replaceChildren(
    shape(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": labels.join(" and ") },
      ...grid,
      ...lines,
      shape("text", { x: LEFT, y: HEIGHT - 4 }, ago),
      shape("text", { x: WIDTH, y: HEIGHT - 4, "text-anchor": "end" }, "now"),
    ),
    element("div", "legend", ...labels.map((label, n) => element("span", STYLES[n], `${n ? "╍" : "━"} ${label}`))),
  );
}
