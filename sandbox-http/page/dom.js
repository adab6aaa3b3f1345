/** Building blocks. Strings become text nodes and nothing here parses HTML, so users' text stays text. */

import { ApiError } from "./api.js";
import { has, t } from "./i18n.js";
import { translate } from "./phrases.js";

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {Record<string, string | number | boolean | null | undefined | ((event: Event) => unknown)>} attributes
 *   A function listens to the event of that name.
 * @param {...Child} children
 * @returns {HTMLElementTagNameMap[K]}
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : String(value));
  }
  fill(element, ...children);
  return element;
}

/**
 * @param {Element} element
 * @param {...Child} children
 */
export function fill(element, ...children) {
  element.replaceChildren(...children.filter((child) => child !== false && child != null));
}

/**
 * @param {string} label
 * @param {() => unknown} click
 * @param {Record<string, string | boolean>} [attributes]
 */
export function button(label, click, attributes = {}) {
  return h("button", { type: "button", click, ...attributes }, label);
}

/**
 * A modal dialog that leaves the document when it closes. The browser traps the focus and handles Escape.
 * @param {object} parts
 * @param {string} parts.title
 * @param {Child[]} parts.body
 * @param {Child[]} parts.actions
 * @param {string} [parts.size]
 * @param {() => Promise<unknown>} [parts.submit] Never runs twice at once.
 */
export function openDialog({ title, body, actions, size = "", submit }) {
  const dialog = h("dialog", { class: size, "aria-label": title });
  const warning = h("span", { class: "hint", role: "status" });
  /** @param {Event} event */
  const guarded = async (event) => {
    event.preventDefault();
    if (form.ariaBusy === "true") return;
    form.ariaBusy = "true";
    try {
      await submit?.();
    } finally {
      form.ariaBusy = "false";
    }
  };
  const form = h(
    "form",
    { novalidate: true, submit: guarded },
    h("header", {}, h("h2", {}, title), button("×", () => dialog.close(), { class: "x", "aria-label": t("close") })),
    h("div", { class: "body" }, ...body),
    h("footer", {}, warning, ...actions),
  );
  // Escape is easy to press by mistake, so the first one does not throw typed text away.
  let typed = false;
  form.addEventListener("input", () => typed = true);
  dialog.addEventListener("cancel", (event) => {
    if (!typed) return;
    event.preventDefault();
    typed = false;
    fill(warning, t("unsaved"));
  });
  dialog.append(form);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/** @param {string} message One of the server's, in which backticks mark code. */
export function sentence(message) {
  const parts = translate(message).split("`").map((part, index) => index % 2 ? h("code", {}, part) : part);
  return h("span", { class: "sentence" }, ...parts);
}

/**
 * An error as a headline in the page's language, with the server's own words beneath.
 * @param {unknown} error
 * @param {Record<string, string>} [headlines] Better headlines for some kinds of error, where the caller knows more.
 */
export function errorNotice(error, headlines = {}) {
  const key = error instanceof ApiError ? headlines[error.kind] ?? `error.${error.kind}` : "";
  const detail = error instanceof Error ? error.message : String(error);
  return h(
    "div",
    { class: "notice bad", role: "alert" },
    h("strong", {}, t(has(key) ? key : "error.other")),
    detail && h("p", {}, sentence(detail)),
  );
}

let toastTimer = 0;

/** @param {string} text */
export function toast(text) {
  const element = /** @type {HTMLElement} */ (document.getElementById("toast"));
  element.textContent = text;
  clearTimeout(toastTimer);
  toastTimer = Number(setTimeout(() => fill(element), 4000));
}

/**
 * @param {string} state One of the `state.*` messages.
 */
export function badge(state) {
  return h("span", { class: `state ${state}` }, t(`state.${state}`));
}

/** @param {string} image A pinned reference, of which the start of the digest is shown. */
export function digest(image) {
  return h("code", { class: "digest", title: image }, image.slice(image.lastIndexOf("sha256:")).slice(0, 19));
}

/**
 * A table that turns into a list of cards on a narrow screen.
 * @param {string[]} headings
 * @param {{ key?: string, cells: Child[] }[]} rows
 */
export function table(headings, rows) {
  const head = h("tr", {}, ...headings.map((heading) => h("th", { scope: "col" }, h("span", {}, heading))));
  const body = rows.map(({ key, cells }) =>
    h("tr", { "data-key": key }, ...cells.map((cell, index) => h("td", { "data-label": headings[index] }, cell)))
  );
  return h("table", {}, h("thead", {}, head), h("tbody", {}, ...body));
}
