/** Labelled inputs that can show the server's problems beside themselves. */

import { fill, h, sentence } from "./dom.js";
import { has, t } from "./i18n.js";

/** @typedef {HTMLInputElement | HTMLTextAreaElement | HTMLSelectElement} Control */

export class Form {
  /** @type {Map<string, { control: Control, error: HTMLElement }>} */
  #fields = new Map();

  /**
   * @param {string} name The field's name in the API, which also finds its label and hint.
   * @param {Control} control
   * @param {HTMLElement} [shown] What to display, if the control is inside something.
   */
  field(name, control, shown = control) {
    const id = `field-${name}`;
    const error = h("p", { class: "error", id: `${id}-error` });
    const hint = has(`hint.${name}`) && h("p", { class: "hint", id: `${id}-hint` }, t(`hint.${name}`));
    Object.assign(control, { id, name });
    control.setAttribute("aria-describedby", hint ? `${error.id} ${hint.id}` : error.id);
    control.addEventListener("input", () => this.#mark(name, []));
    this.#fields.set(name, { control, error });
    return h("div", { class: "field" }, h("label", { for: id }, t(`field.${name}`)), shown, error, hint);
  }

  /**
   * @param {string} name
   * @param {string | number | null | undefined} value
   * @param {Record<string, string | boolean>} [attributes]
   */
  input(name, value, attributes = {}) {
    return this.field(name, h("input", { value, autocomplete: "off", spellcheck: "false", ...attributes }));
  }

  /** @param {string} name */
  text(name) {
    return this.#fields.get(name)?.control.value.trim() ?? "";
  }

  /** @param {string} name A field that holds a list, separated by spaces or commas. */
  words(name) {
    return this.text(name).split(/[\s,]+/).filter(Boolean);
  }

  /**
   * Shows each problem under its field, moves the focus to the first, and returns those that have no field.
   * @param {import("./api.js").Problem[]} problems
   */
  report(problems) {
    const owner = (/** @type {{ field?: string }} */ { field = "" }) => field.split(/[.[]/)[0];
    const visible = [...this.#fields].filter(([, { control }]) => control.checkVisibility());
    for (const [name] of visible) {
      const messages = problems.filter((problem) => owner(problem) === name).map(({ message }) => message);
      this.#mark(name, messages);
    }
    visible.find(([, { control }]) => control.ariaInvalid === "true")?.[1].control.focus();
    return problems.filter((problem) => !visible.some(([name]) => name === owner(problem)));
  }

  /**
   * @param {string} name
   * @param {string[]} messages
   */
  #mark(name, messages) {
    const field = this.#fields.get(name);
    if (!field) return;
    field.control.ariaInvalid = String(messages.length > 0);
    fill(field.error, ...messages.map(sentence));
  }
}
