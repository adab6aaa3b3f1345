/** The catalogue, and the way into every dialog. */

import { confirmDelete, openWizard } from "./actions.js";
import { ApiError, call, useToken } from "./api.js";
import { openBuild } from "./build.js";
import { badge, button, digest, errorNotice, fill, h, table } from "./dom.js";
import { openEditor } from "./editor.js";
import { Form } from "./form.js";
import { openAudit, openHistory } from "./history.js";
import { language, LANGUAGES, setLanguage, t } from "./i18n.js";
import { label } from "./phrases.js";

/** @import { Catalogue, Profile } from "./api.js" */

const app = /** @type {HTMLElement} */ (document.getElementById("app"));
/** @type {Catalogue | undefined} */
let catalogue;
/** @type {unknown} */
let failure;
let triedToken = false;
let latest = 0;
let timer = 0;

async function refresh() {
  const mine = ++latest;
  const before = failure ? "" : JSON.stringify(catalogue);
  const outcome = await call("GET", "").catch((error) => error);
  if (mine !== latest) return;
  [catalogue, failure] = outcome instanceof Error ? [undefined, outcome] : [outcome, undefined];
  if (failure || JSON.stringify(catalogue) !== before) render();
  clearTimeout(timer);
  if (catalogue?.profiles.some(({ building }) => building)) timer = Number(setTimeout(refresh, 2000));
}

/** @param {Profile} profile */
function imageCell({ building, state, outdated, image }) {
  const shown = building ? "building" : state === "ready" && outdated ? "outdated" : state;
  return h("div", { class: "lines-of" }, badge(shown), image && digest(image));
}

/** @param {Profile} profile */
function nameCell(profile) {
  return h(
    "div",
    { class: "lines-of" },
    h(
      "div",
      { class: "title" },
      h("strong", {}, label(profile, "name")),
      profile.name !== profile.id && h("code", {}, profile.id),
      profile.builtin && h("span", { class: "tag" }, t("builtin")),
      profile.docker_socket && h("span", { class: "tag bad", title: t("socket.warning") }, t("socket.tag")),
    ),
    profile.description && h("p", { class: "hint" }, label(profile, "description")),
  );
}

/** @param {Profile} profile */
function resourcesCell({ memory, cpus, scratch_size, tmp_size, shm_size }) {
  /** @param {string} size */
  const spell = (size) => size.replace(/^(\d+)([kmgt])$/, (_, count, unit) => `${count} ${t(`unit.${unit}`)}`);
  const main = [memory && spell(memory), cpus && t("cpus", Number(cpus).toLocaleString(language()))].filter(Boolean);
  const mounts = Object.entries({ scratch: scratch_size, tmp: tmp_size, shm: shm_size })
    .flatMap(([name, size]) => size ? [h("span", {}, `${name} ${spell(size)}`)] : []);
  return h(
    "div",
    { class: "lines-of resources" },
    main.length ? h("span", {}, main.join(" · ")) : h("span", { class: "muted" }, t("default")),
    mounts.length > 0 && h("p", { class: "hint" }, ...mounts),
  );
}

/**
 * @param {Catalogue} current
 * @param {Profile} profile
 */
function actionsCell(current, profile) {
  const writer = current.role === "writer";
  /**
   * @param {string} name
   * @param {() => unknown} click
   * @param {string} [style]
   */
  const action = (name, click, style = "quiet") =>
    button(t(name), click, { class: style, "data-action": name, "aria-label": `${t(name)}: ${profile.id}` });
  /** @param {import("./build.js").Action} how */
  const build = (how) => () => openBuild(profile, how, writer, refresh);
  const start = profile.source === "image" ? "pull" : profile.image ? "rebuild" : "build";
  return h(
    "div",
    { class: "actions" },
    profile.building ? action("log", build("watch"), "first") : writer && action(start, build(start), "first"),
    writer && action("edit", () => openEditor(current, profile, refresh)),
    action("history", () => openHistory(profile)),
    writer && !profile.builtin && action("delete", () => confirmDelete(profile, refresh), "quiet danger"),
  );
}

/** @param {Catalogue} current */
function catalogueView(current) {
  const writer = current.role === "writer";
  const rows = current.profiles.map((profile) => ({
    key: profile.id,
    cells: [
      nameCell(profile),
      profile.toolchains.length > 0 &&
      h("div", { class: "chips" }, ...profile.toolchains.map((name) => h("span", {}, name))),
      resourcesCell(profile),
      imageCell(profile),
      actionsCell(current, profile),
    ],
  }));
  const headings = ["profile", "toolchains", "resources", "image", "actions"].map((name) => t(`column.${name}`));
  return [
    h(
      "div",
      { class: "heading" },
      h("div", {}, h("h1", {}, t("title")), h("p", { class: "muted" }, t("subtitle"))),
      h(
        "div",
        { class: "toolbar" },
        button(t("audit"), openAudit, { "data-action": "audit" }),
        writer && button(t("wizard"), () => openWizard(current, refresh), { "data-action": "wizard" }),
        writer && button(t("new"), () => openEditor(current, {}, refresh), { class: "primary", "data-action": "new" }),
      ),
    ),
    h("div", { class: "card catalogue" }, table(headings, rows)),
  ];
}

function signInView() {
  const form = new Form();
  /** @param {Event} event */
  const submit = (event) => {
    event.preventDefault();
    triedToken = true;
    useToken(form.text("token"));
    refresh();
  };
  return h(
    "form",
    { class: "card sign-in stack", submit },
    h("h1", {}, t("error.unauthenticated")),
    form.input("token", "", { type: "password", "data-action": "token" }),
    triedToken && h("p", { class: "error", role: "alert" }, t("token.wrong")),
    h("button", { class: "primary" }, t("continue")),
  );
}

function content() {
  if (catalogue) return catalogueView(catalogue);
  if (failure instanceof ApiError && failure.kind === "unauthenticated") return [signInView()];
  if (failure) return [h("div", { class: "sign-in stack" }, errorNotice(failure), button(t("retry"), refresh))];
  return [h("p", { class: "empty" }, t("loading"))];
}

/** The control that was used last. Rendering replaces it, and the focus must find its successor. */
let focused = "";
app.addEventListener("focusin", ({ target }) => {
  if (!(target instanceof HTMLElement)) return;
  const row = target.closest("tr")?.dataset.key;
  const own = target.classList.contains("first") ? ".first" : `[data-action="${target.dataset.action}"]`;
  focused = row ? `[data-key="${CSS.escape(row)}"] ${own}` : own;
});

function restoreFocus() {
  if (!focused || document.querySelector("dialog[open]") || app.contains(document.activeElement)) return;
  /** @type {HTMLElement | null} */ (app.querySelector(focused))?.focus({ preventScroll: true });
}
// The event does not bubble, so it is caught on its way down.
document.addEventListener("close", restoreFocus, true);

function render() {
  document.documentElement.lang = language();
  document.title = t("title");
  const languages = Object.entries(LANGUAGES).map(([code, name]) => {
    const choose = () => {
      setLanguage(code);
      render();
    };
    const pressed = String(code === language());
    return button(code.toUpperCase(), choose, { title: name, "aria-pressed": pressed, "data-action": code });
  });
  const bar = h(
    "header",
    { class: "bar" },
    h("span", { class: "brand" }, h("img", { src: "icon.svg", alt: "", width: 24, height: 24 }), t("brand")),
    catalogue && h("span", { class: "who muted" }, `${catalogue.actor} · ${t(`role.${catalogue.role}`)}`),
    h("div", { class: "languages", role: "group", "aria-label": t("language") }, ...languages),
  );
  fill(app, bar, h("main", {}, ...content()));
  restoreFocus();
}

/** A token comes in the fragment, which browsers send to no server. It must not stay in the history either. */
function start() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    useToken(token);
    history.replaceState(null, "", location.pathname + location.search);
  }
  refresh();
}

addEventListener("hashchange", start);
document.addEventListener("visibilitychange", () => catalogue && !document.hidden && refresh());
render();
start();
