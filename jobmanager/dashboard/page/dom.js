// DOM construction. Strings only become text nodes, so no name or message is parsed as markup.

const SVG_TAGS = new Set(["path", "text"]);

/** Return an element. `spec` is a tag with classes, such as "td.number". A first plain object gives attributes. */
export function createElement(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) node.setAttribute("class", classes.join(" "));
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) node.setAttribute(name, value);
  }
  node.append(...listPresentChildren(children));
  return node;
}

const listPresentChildren = (children) => children.flat(Infinity).filter((child) => child !== false && child != null);

/** Replace the children of `parent`, changing only the nodes that differ, to preserve selections and clicks. */
export function updateChildren(parent, ...children) {
  const newChildren = listPresentChildren(children);
  newChildren.forEach((next, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(next);
    else if (old.nodeName !== next.nodeName) old.replaceWith(next);
    else if (old.isEqualNode(next)) return;
    else if (old.nodeType === Node.TEXT_NODE) old.data = next.data;
    else {
      for (const name of old.getAttributeNames()) if (!next.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of next.attributes) old.setAttribute(name, value);
      updateChildren(old, ...next.childNodes);
    }
  });
  while (parent.childNodes.length > newChildren.length) parent.lastChild.remove();
}

export const buildLink = (route) => `#${new URLSearchParams(route)}`;

export const createPanel = (title, ...children) => createElement("section.panel", createElement("h2", title), ...children);

export const createBadge = (state) => createElement(`span.badge.${state}`, state);

export const createTile = (label, value, tone = "plain") => createElement(`div.tile.${tone}`, createElement("span", label), createElement("b", value));

export const createBar = (ratio, tone) =>
  createElement("span.bar", createElement(`progress.${tone}`, { value: ratio }), createElement("span", `${Math.round(ratio * 100)}%`));

/** A heading that starts with ">" marks a numeric column. */
export function createTable(headings, rows, emptyText = "None.") {
  if (!rows.length) return createElement("p.empty", emptyText);
  const createCell = (tag, index, content) => createElement(headings[index].startsWith(">") ? `${tag}.number` : tag, content);
  const head = createElement("tr", headings.map((heading, index) => createCell("th", index, heading.replace(">", ""))));
  const body = rows.map((row) => createElement("tr", row.map((content, index) => createCell("td", index, content))));
  return createElement("div.scroll", createElement("table", createElement("thead", head), createElement("tbody", body)));
}
