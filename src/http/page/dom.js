// Views describe the page, and `patch` changes only what differs. So a refresh leaves focus, selected text, the scroll
// position and a click in progress alone. Text from mail only ever enters as a text node, never as markup.

const SVG = "http://www.w3.org/2000/svg";
/** What each node was last drawn from. */
const drawn = new WeakMap();

/** Children are descriptions, text or lists of them; null and false are left out. Rows of a list need a `key`. */
export const h = (tag, props, ...children) => ({ tag, props, children });

export function patch(parent, children) {
  const wanted = children.flat(Infinity).flatMap((child, index) => {
    if (child == null || child === false) return [];
    const view = typeof child === "object" ? child : { tag: "#text", props: {}, text: String(child) };
    return { ...view, key: `${view.tag} ${view.props.key ?? view.props.id ?? index}` };
  });
  const keys = new Set(wanted.map((view) => view.key));
  [...parent.childNodes].filter((node) => !keys.has(drawn.get(node)?.key)).forEach((node) => node.remove());
  const existing = new Map([...parent.childNodes].map((node) => [drawn.get(node).key, node]));
  wanted.forEach((view, index) => {
    const node = existing.get(view.key) ?? create(parent, view);
    update(node, view);
    if (parent.childNodes[index] !== node) move(parent, node, parent.childNodes[index] ?? null);
  });
}

function create(parent, { tag }) {
  if (tag === "#text") return document.createTextNode("");
  return tag === "svg" || parent.namespaceURI === SVG
    ? document.createElementNS(SVG, tag)
    : document.createElement(tag);
}

function move(parent, node, before) {
  const focused = node.contains(document.activeElement) && document.activeElement;
  parent.insertBefore(node, before);
  if (focused) focused.focus({ preventScroll: true });
}

function update(node, view) {
  const old = drawn.get(node)?.props ?? {};
  drawn.set(node, view);
  if (view.tag === "#text") {
    if (node.data !== view.text) node.data = view.text;
    return;
  }
  for (const name of Object.keys({ ...old, ...view.props })) {
    const value = view.props[name];
    if (name.startsWith("on") || name === "checked" || name === "value") {
      if (node[name] !== value) node[name] = value;
    } else if (name !== "key" && value !== old[name]) {
      value == null || value === false ? node.removeAttribute(name) : node.setAttribute(name, value);
    }
  }
  patch(node, view.children);
}
