/** The dialog that shows a build's or a pull's log as it grows. */

import { ApiError, call, follow } from "./api.js";
import { badge, button, errorNotice, fill, h, openDialog } from "./dom.js";
import { t } from "./i18n.js";
import { label } from "./phrases.js";

/** @typedef {"build" | "rebuild" | "pull" | "watch"} Action */

const MAX_LINES = 5000;

/** @param {string} text A log, whose colour codes would show as noise. */
export function plain(text) {
  // deno-lint-ignore no-control-regex
  return text.replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "");
}

/**
 * Closing the dialog leaves the work running.
 * @param {import("./api.js").Profile} profile
 * @param {Action} action
 * @param {boolean} mayStop
 * @param {() => unknown} changed
 */
export async function openBuild(profile, action, mayStop, changed) {
  const path = `/${profile.id}/build`;
  const log = h("pre", { class: "log", role: "log", tabindex: 0, "aria-label": t("log"), "aria-live": "off" });
  const state = h("div", { class: "progress", role: "status" }, badge("building"), t("build.running"));
  const outcome = h("div");
  const stop = button(t("build.stop"), () => call("DELETE", path).catch((e) => fill(outcome, errorNotice(e))), {
    class: "danger",
    hidden: !mayStop,
  });
  const close = button(t("close"), () => dialog.close(), { autofocus: true });
  const title = t(action === "pull" ? "pull.title" : "build.title", label(profile, "name"));
  const dialog = openDialog({ title, size: "wide", body: [state, log, outcome], actions: [stop, close] });
  const closed = new AbortController();
  dialog.addEventListener("close", () => closed.abort());

  /** @param {string} text */
  const append = (text) => {
    const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    log.append(`${plain(text)}\n`);
    if (log.childNodes.length > MAX_LINES) log.firstChild?.remove();
    if (atEnd) log.scrollTop = log.scrollHeight;
  };

  try {
    const target = { build: path, rebuild: `${path}?no_cache=true`, pull: `/${profile.id}/pull`, watch: path }[action];
    for await (const step of follow(action === "watch" ? "GET" : "POST", target, closed.signal)) {
      // The list behind the dialog shows the work from its first line on.
      if (!log.hasChildNodes()) changed();
      if (step.type === "log") append(step.text);
      if (step.type === "failed") {
        fill(state, badge(step.error.kind === "cancelled" ? "cancelled" : "failed"));
        if (step.error.kind !== "cancelled") fill(outcome, errorNotice(new ApiError(step.error)));
        return;
      }
      if (step.type === "done") {
        fill(state, badge("ready"), t("build.done"));
        fill(outcome, h("div", { class: "notice good" }, h("strong", {}, t("pinned")), h("code", {}, step.image)));
        return;
      }
    }
    throw new ApiError({ kind: "cut", message: "" });
  } catch (error) {
    fill(state);
    log.hidden = !log.hasChildNodes();
    fill(outcome, errorNotice(error instanceof ApiError ? error : new ApiError({ kind: "cut", message: "" })));
  } finally {
    if (document.activeElement === stop) close.focus();
    stop.hidden = true;
    changed();
  }
}
