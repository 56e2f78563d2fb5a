// A small line chart that starts at zero and stretches to its box.
import { element } from "./dom.js";

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

function ceiling(value) {
  const decade = 10 ** Math.floor(Math.log10(value));
  return decade * [1, 1.5, 2, 3, 5, 7.5, 10].find((step) => step * decade >= value);
}

// `current` is a last value that is still changing, or null.
export function plot(values, current, format) {
  const all = current ? [...values, current] : values;
  const top = ceiling(Math.max(...all, 0) || 1);
  const points = all.map((v, i) => `${all.length > 1 ? (100 * i) / (all.length - 1) : 50} ${100 - (100 * v) / top}`);
  const svg = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" });
  svg.setAttribute("aria-label", `The last ${all.length} requests`);
  svg.append(shape("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" }));
  if (all.length > 0) svg.append(shape("path", { d: `M${points.join("L")}` }));
  points.forEach((point, i) => {
    const dot = svg.appendChild(shape("path", { class: i < values.length ? "dot" : "live", d: `M${point}h0` }));
    dot.appendChild(shape("title", {})).textContent = format(all[i]);
  });
  const scale = element("div", "note", element("span", "", all.length ? format(top) : ""), element("span", "", "0"));
  return element("div", "plot", scale, svg);
}
