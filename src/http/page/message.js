// A stored message as its recipient would see it.
//
// Its HTML is a stranger's. It only ever goes into the viewer's frame, whose sandbox runs no script and gives it no
// origin, and whose policy lets it load nothing.

import { ask, request } from "./api.js";
import { h } from "./dom.js";
import { button, choice, number, quiet, terms } from "./parts.js";

/**
 * @typedef {{ number: number, name: ?string, content_type: string, content_id: ?string, size: number }} Attachment
 * @typedef {{ name: string, value: string }} Field
 * @typedef {{ headers: Field[], text: ?string, html: ?string, attachments: Attachment[] }} Parts
 */

const USUAL_FIELDS = ["from", "to", "cc", "reply-to", "date"];
/** A message may name one large image a thousand times. In characters. */
const MAX_INLINED = 32e6;
const MAX_LINKS = 50;
/** These could have the browser open a connection, which no policy forbids. */
const CONNECTING_TAGS = /<(link|meta|base|i?frame|object|embed)(?=[\s/>])/gi;

/**
 * The message that is open. A message never changes, so it is loaded once.
 * @type {{ id: string, parts?: Parts, html?: string, shown?: string, error?: string }}
 */
let open = { id: "" };

const redraw = () => dispatchEvent(new Event("redraw"));

/** @param {string} id */
export function messageView(id) {
  if (open.id !== id) load(id);
  const { parts, error } = open;
  if (!parts) return quiet(error ?? "Loading the message…");
  const usual = parts.headers.filter(({ name }) => USUAL_FIELDS.includes(name.toLowerCase()));
  const forms = [["header", "Header"]];
  if (parts.text !== null) forms.unshift(["text", "Text"]);
  if (parts.html !== null) forms.unshift(["html", "HTML"]);
  const shown = open.shown ?? forms[0][0];
  const show = (/** @type {string} */ form) => {
    open.shown = form;
    redraw();
  };
  return h(
    "section",
    { id: "message", key: id },
    fieldList(usual),
    choice("form", "How to show the message", forms, shown, show),
    shown === "html" && [htmlFrame(), linkList(parts.html ?? "")],
    shown === "text" && h("pre", { id: "message-text" }, parts.text),
    shown === "header" && fieldList(parts.headers),
    parts.attachments.length > 0 && h("ul", { id: "attachments" }, parts.attachments.map(attachmentItem)),
    error && quiet(error),
  );
}

/** @param {string} id */
async function load(id) {
  const message = (open = /** @type {typeof open} */ ({ id }));
  try {
    const parts = await ask(`queue/${encodeURIComponent(id)}/parts`);
    message.html = await withImages(id, (parts.html ?? "").replace(CONNECTING_TAGS, "<param"), parts.attachments);
    message.parts = parts;
  } catch (error) {
    message.error = error instanceof Error ? error.message : String(error);
  }
  redraw();
}

/** @param {Field[]} fields */
const fieldList = (fields) => h("dl", { class: "facts" }, terms(fields.map(({ name, value }) => [name, value])));

function htmlFrame() {
  const fill = (/** @type {{ target: HTMLIFrameElement }} */ { target }) => {
    const inner = target.contentDocument?.querySelector("iframe");
    if (inner) inner.srcdoc = open.html ?? "";
  };
  return h("iframe", { id: "message-html", title: "The message", src: "viewer.html", onload: fill });
}

/**
 * Links in the frame lead nowhere. These show their whole address.
 * @param {string} html
 */
function linkList(html) {
  const found = [...html.matchAll(/href\s{0,9}=\s{0,9}["']?(https?:\/\/[^\s"'<>]+)/gi)];
  const urls = [...new Set(found.map(([, url]) => url.replaceAll("&amp;", "&")))].slice(0, MAX_LINKS);
  const item = (/** @type {string} */ href) =>
    h("li", {}, h("a", { href, target: "_blank", rel: "noopener noreferrer" }, href));
  return urls.length > 0 && h("details", { id: "links" }, h("summary", {}, "Its links"), h("ul", {}, urls.map(item)));
}

/**
 * Puts each inline image in the place of its `cid:` address.
 * @param {string} id
 * @param {string} html
 * @param {Attachment[]} attachments
 */
async function withImages(id, html, attachments) {
  const images = new Map();
  for (const attachment of attachments) {
    const { content_id, content_type } = attachment;
    if (content_id === null) continue;
    const names = [content_id, encodeURIComponent(content_id)].filter((name) => html.includes(name));
    if (names.length === 0) continue;
    // The type goes into the HTML, so it must be a plain word. Browsers tell an image's kind by its bytes.
    const type = /^image\/[\w+.-]+$/.test(content_type) ? content_type : "image/png";
    const url = await asDataUrl(new Blob([await fetchAttachment(id, attachment)], { type }));
    names.forEach((name) => images.set(name, url));
  }
  let room = MAX_INLINED;
  return html.replace(/cid:([^\s"'<>)]+)/gi, (written, name) => {
    const url = images.get(name);
    if (!url || url.length > room) return written;
    room -= url.length;
    return url;
  });
}

/**
 * @param {Blob} blob
 * @returns {Promise<string>}
 */
function asDataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

/**
 * @param {string} id
 * @param {Attachment} attachment
 */
async function fetchAttachment(id, attachment) {
  const response = await request(`queue/${encodeURIComponent(id)}/parts/${attachment.number}`);
  return /** @type {Response} */ (response).blob();
}

/** @param {Attachment} attachment */
function attachmentItem(attachment) {
  const name = attachment.name ?? `attachment-${attachment.number}`;
  const save = () =>
    fetchAttachment(open.id, attachment).then(
      (blob) => saveAs(name, blob),
      (error) => {
        open.error = error.message;
        redraw();
      },
    );
  return h("li", {}, button(name, save), ` ${attachment.content_type}, ${number(attachment.size)} bytes`);
}

/**
 * A plain link could not carry the token, so the page fetches a file and then has the browser save it.
 * @param {string} name
 * @param {Blob} blob
 */
export function saveAs(name, blob) {
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  URL.revokeObjectURL(href);
}
