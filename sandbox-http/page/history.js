/** A profile's builds, and the record of every change. */

import { call } from "./api.js";
import { plain } from "./build.js";
import { badge, button, digest, errorNotice, fill, h, openDialog, sentence, table } from "./dom.js";
import { has, language, t } from "./i18n.js";
import { label } from "./phrases.js";

/**
 * @typedef {object} Change
 * @property {number} sequence
 * @property {string} kind
 * @property {string} profile
 * @property {string} actor
 * @property {string} time
 * @property {string[]} changed
 * @property {string | null} image
 *
 * @typedef {Change & { build: { outcome: string, duration_ms: number, error: string | null, log: string } }} Build
 */

/** @param {string} at */
function moment(at) {
  const text = new Date(at).toLocaleString(language(), { dateStyle: "medium", timeStyle: "short" });
  return h("time", { datetime: at }, text);
}

/** @param {number} milliseconds */
function duration(milliseconds) {
  const [value, unit] = milliseconds < 120_000 ? [milliseconds / 1000, "second"] : [milliseconds / 60_000, "minute"];
  return value.toLocaleString(language(), { style: "unit", unit, maximumFractionDigits: 1 });
}

/**
 * @param {string} title
 * @param {() => Promise<HTMLElement>} load
 */
async function show(title, load) {
  const content = h("div", { class: "records" }, h("p", { class: "empty" }, t("loading")));
  const close = button(t("close"), () => dialog.close(), { autofocus: true });
  const dialog = openDialog({ title, size: "wide", body: [content], actions: [close] });
  fill(content, await load().catch((error) => errorNotice(error)));
}

/**
 * @param {string} title
 * @param {string} text
 */
function openLog(title, text) {
  const log = h("pre", { class: "log", tabindex: 0 }, plain(text));
  const close = button(t("close"), () => dialog.close(), { autofocus: true });
  const dialog = openDialog({ title, size: "wide", body: [log], actions: [close] });
  log.scrollTop = log.scrollHeight;
}

/** @param {import("./api.js").Profile} profile */
export function openHistory(profile) {
  const title = t("build.title", label(profile, "name"));
  return show(t("history.title", label(profile, "name")), async () => {
    /** @type {{ builds: Build[] }} */
    const { builds } = await call("GET", `/${profile.id}/builds`);
    if (!builds.length) return h("p", { class: "empty" }, t("history.empty"));
    const rows = builds.map(({ time, actor, image, build: { outcome, duration_ms, error, log } }) => {
      const detail = error ? h("p", { class: "hint" }, sentence(error)) : image && digest(image);
      const tail = log && button(t("log"), () => openLog(title, log), { class: "link" });
      const result = h("div", { class: "lines-of" }, badge(outcome), detail, tail);
      return { cells: [moment(time), actor, duration(duration_ms), result] };
    });
    return table(["when", "who", "duration", "result"].map((name) => t(`column.${name}`)), rows);
  });
}

/**
 * @param {string} kind
 * @param {string[]} fields
 */
function describe(kind, fields) {
  const names = fields.map((field) => has(`field.${field}`) ? t(`field.${field}`) : field).join(", ");
  return h("div", { class: "lines-of" }, h("span", {}, t(kind)), names && h("p", { class: "hint" }, names));
}

export function openAudit() {
  return show(t("audit"), async () => {
    /** @type {Change[]} */
    const changes = [];
    const records = h("div");
    const more = button(t("audit.more"), () => load().catch((error) => records.append(errorNotice(error))));
    const load = async () => {
      const before = changes.length ? `?before=${changes[changes.length - 1].sequence}` : "";
      /** @type {{ events: Change[], more: boolean }} */
      const page = await call("GET", `/audit${before}`);
      changes.push(...page.events);
      const rows = changes.map(({ time, actor, kind, profile, changed }) => ({
        cells: [moment(time), actor, h("code", {}, profile), describe(kind, changed)],
      }));
      const headings = ["when", "who", "profile", "change"].map((name) => t(`column.${name}`));
      fill(records, rows.length ? table(headings, rows) : h("p", { class: "empty" }, t("audit.empty")));
      more.hidden = !page.more;
    };
    await load();
    return h("div", { class: "stack" }, records, more);
  });
}
