/** The dialog that creates or edits a profile. */

import { ApiError, call } from "./api.js";
import { codeEditor } from "./code.js";
import { button, errorNotice, fill, h, openDialog, toast } from "./dom.js";
import { Form } from "./form.js";
import { t } from "./i18n.js";
import { label, translate } from "./phrases.js";

/** @import { Catalogue, Profile } from "./api.js" */

const SIZES = /** @type {const} */ (["memory", "scratch_size", "tmp_size", "shm_size"]);

/**
 * The choice among the three sources of an image, with the fields of each.
 * @param {Form} form
 * @param {Partial<Profile>} profile
 * @param {string[]} bases
 */
function sourceSection(form, profile, bases) {
  let chosen = profile.dockerfile_override ? "dockerfile" : profile.image && !profile.base ? "image" : "recipe";
  const text = h("textarea", { spellcheck: "false", autocapitalize: "off" }, profile.dockerfile_override ?? "");
  text.placeholder = "FROM debian:12-slim\nRUN apt-get update && apt-get install -y git";
  const code = codeEditor(text);
  const composed = h("pre", { tabindex: 0 });
  const preview = h("details", {}, h("summary", {}, t("preview")), composed);
  const options = bases.map((base) => h("option", { selected: base === profile.base }, base));

  /** @type {Record<string, HTMLElement>} */
  const panels = {
    recipe: h(
      "div",
      { class: "stack" },
      h(
        "div",
        { class: "row narrow-first" },
        form.field("base", h("select", {}, ...options)),
        form.input("packages", profile.packages?.join(" "), { placeholder: "make imagemagick" }),
      ),
      preview,
    ),
    dockerfile: form.field("dockerfile_override", text, code.element),
    image: form.input("image", chosen === "image" ? profile.image : "", {
      class: "mono",
      placeholder: "registry.example.com/team/tools@sha256:…",
    }),
  };
  const value = () =>
    chosen === "recipe"
      ? { base: form.text("base"), packages: form.words("packages") }
      : chosen === "dockerfile"
      ? { dockerfile_override: text.value }
      : { image: form.text("image") };

  let latest = 0;
  let timer = 0;
  const check = async () => {
    if (chosen === "dockerfile" ? !text.value.trim() : chosen === "image" || !preview.open) return;
    const mine = ++latest;
    const outcome = await call("POST", "/preview", value()).catch((error) => error);
    if (mine !== latest) return;
    if (chosen === "dockerfile") code.mark(outcome instanceof ApiError ? outcome.problems : []);
    else composed.textContent = outcome instanceof Error ? translate(outcome.message) : outcome.dockerfile;
  };
  const checkSoon = () => {
    latest++;
    clearTimeout(timer);
    timer = Number(setTimeout(check, 350));
  };
  preview.addEventListener("toggle", check);

  /** @param {string} source */
  const choose = (source) => {
    chosen = source;
    for (const [name, panel] of Object.entries(panels)) panel.hidden = name !== chosen;
  };
  choose(chosen);
  const radios = Object.keys(panels).map((source) => {
    const radio = { type: "radio", name: "source", value: source, checked: source === chosen };
    return h("label", {}, h("input", { ...radio, change: () => choose(source) }), t(`source.${source}`));
  });
  const element = h(
    "fieldset",
    { input: checkSoon },
    h("legend", {}, t("section.image")),
    h("div", { class: "segments", role: "radiogroup", "aria-label": t("section.image") }, ...radios),
    ...Object.values(panels),
  );
  return { element, value, mark: code.mark, focus: () => text.focus() };
}

/**
 * @param {boolean} checked
 * @param {boolean} enabled Whether the installation permits the socket at all.
 */
function socketSection(checked, enabled) {
  const box = h("input", { type: "checkbox", name: "docker_socket", checked, disabled: !enabled && !checked });
  box.setAttribute("aria-describedby", "socket-warning");
  const element = h(
    "div",
    { class: "socket" },
    h("label", {}, box, t("field.docker_socket")),
    h("p", { id: "socket-warning" }, t("socket.warning"), !enabled && ` ${t("socket.disabled")}`),
  );
  box.addEventListener("change", () => element.scrollIntoView({ block: "nearest" }));
  return { element, value: () => box.checked };
}

/** @param {string} text Lines of `NAME=value`. A line with no value is left for the server to refuse. */
function parseVariables(text) {
  const lines = text.split("\n").map((line) => line.trim()).filter(Boolean);
  return Object.fromEntries(lines.map((line) => {
    const [name, ...value] = line.split("=");
    return [name.trim(), value.join("=").trim()];
  }));
}

/**
 * @param {Catalogue} catalogue
 * @param {Partial<Profile>} profile One with no revision is new.
 * @param {() => unknown} saved
 * @param {string} [reasons] Why the model proposed this draft.
 */
export function openEditor(catalogue, profile, saved, reasons) {
  const form = new Form();
  const isNew = profile.revision === undefined;
  const source = sourceSection(form, profile, catalogue.bases);
  const socket = socketSection(profile.docker_socket ?? false, catalogue.docker_socket_enabled);
  const failure = h("div");
  const variables = Object.entries(profile.cache_env ?? {}).map((pair) => pair.join("=")).join("\n");
  const byDefault = { placeholder: t("default") };

  const identity = h(
    "div",
    { class: "stack" },
    h(
      "div",
      { class: "row" },
      form.input("id", profile.id, { class: "mono", readonly: !isNew, autofocus: isNew, placeholder: "data-tools" }),
      form.input("name", profile.name, { autofocus: !isNew }),
    ),
    h(
      "div",
      { class: "row" },
      form.input("description", profile.description, { spellcheck: "true" }),
      form.input("toolchains", profile.toolchains?.join(", "), { placeholder: "python, node" }),
    ),
  );
  const [memory, ...sizes] = SIZES.map((name) =>
    form.input(name, profile[name], { ...byDefault, autofocus: name === "memory" && !!profile.builtin })
  );
  const cpus = form.input("cpus", profile.cpus, { ...byDefault, inputmode: "decimal" });
  const cache = { class: "mono", rows: 2, spellcheck: "false", placeholder: "PIP_CACHE_DIR=/cache/pip" };
  const limits = h("div", { class: "row five" }, memory, cpus, ...sizes);
  const resources = h(
    "fieldset",
    {},
    h("legend", {}, t("section.resources")),
    // These fields are too narrow for a sentence, so their problems go beneath the row.
    h("div", {}, limits, ...limits.querySelectorAll(".error"), h("p", { class: "hint" }, t("hint.sizes"))),
    form.field("cache_env", h("textarea", cache, variables)),
  );

  const collect = () => {
    const runtime = {
      ...Object.fromEntries(SIZES.map((name) => [name, form.text(name) || null])),
      // Russian keyboards give a decimal comma.
      cpus: form.text("cpus").replace(",", ".") || null,
      cache_env: parseVariables(form.text("cache_env")),
      revision: profile.revision,
    };
    if (profile.builtin) return runtime;
    const [id, name, description] = ["id", "name", "description"].map((field) => form.text(field));
    const own = { id, name, description, toolchains: form.words("toolchains"), docker_socket: socket.value() };
    return { ...runtime, ...own, ...source.value() };
  };

  const submit = async () => {
    fill(failure);
    try {
      await (isNew ? call("POST", "", collect()) : call("PUT", `/${profile.id}`, collect()));
      dialog.close();
      toast(t("saved"));
    } catch (error) {
      const problems = error instanceof ApiError ? error.problems : [];
      const inCode = problems.filter(({ field }) => field === "dockerfile_override");
      if (inCode.length) source.focus();
      const unplaced = form.report(problems.filter((problem) => !inCode.includes(problem)));
      source.mark(inCode);
      if (problems.length && !unplaced.length) return;
      fill(failure, errorNotice(error, { conflict: isNew ? "error.exists" : "error.stale" }));
      failure.scrollIntoView({ block: "nearest" });
    }
    // After a conflict too, so that the next attempt starts from the other editor's version.
    saved();
  };

  const dialog = openDialog({
    title: isNew ? t("new") : t("editing", label(/** @type {Profile} */ (profile), "name")),
    body: profile.builtin ? [failure, h("p", { class: "notice" }, t("builtin.note")), resources] : [
      failure,
      reasons ? h("div", { class: "notice" }, h("strong", {}, t("wizard.draft")), h("p", {}, reasons)) : null,
      identity,
      source.element,
      resources,
      socket.element,
    ],
    actions: [
      button(t("cancel"), () => dialog.close()),
      h("button", { class: "primary" }, t(isNew ? "create" : "save")),
    ],
    submit,
  });
}
