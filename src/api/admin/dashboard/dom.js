// Builds elements and formats figures. Text only ever enters the page as text nodes.
export const $ = (selector) => document.querySelector(selector);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter((child) => child));
  return made;
}

export function button(label, onClick) {
  return Object.assign(element("button", "small", label), { type: "button", onclick: onClick });
}

export const note = (...text) => element("p", "note", ...text);

// Leaves the children alone if they are the same, so that text can be selected and buttons clicked.
export function update(parent, children) {
  const same = children.length === parent.childNodes.length && children.every((child, i) => child.isEqualNode(parent.childNodes[i]));
  if (!same) parent.replaceChildren(...children);
}

// `parts` maps a class to its amount.
export function bar(parts, whole) {
  const made = element("div", "bar");
  for (const [name, amount] of Object.entries(parts)) {
    if (amount === 0) continue;
    const part = made.appendChild(element("span", name));
    part.style.width = `${(100 * amount) / whole}%`;
    part.style.flexShrink = 1;
  }
  return made;
}

export const tokenBar = (r, whole) => bar({ reused: r.reused_tokens, computed: r.computed_tokens }, whole);

export const count = (n) => n.toLocaleString("en");
export const rounded = (n) => count(n >= 100 ? Math.round(n) : Number(n.toPrecision(3)));
export const duration = (s) => (s < 1 ? `${Math.round(s * 1000)}\u00a0ms` : `${rounded(s)}\u00a0s`);

export function bytes(n) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(n, 1)) / 10));
  return `${rounded(n / 1024 ** power)}\u00a0${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
