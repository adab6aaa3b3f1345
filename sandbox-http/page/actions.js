/** The small dialogs: a draft from a description, and the question before a delete. */

import { call } from "./api.js";
import { button, errorNotice, fill, h, openDialog, toast } from "./dom.js";
import { openEditor } from "./editor.js";
import { Form } from "./form.js";
import { t } from "./i18n.js";

/** @import { Catalogue, Profile } from "./api.js" */

/**
 * @param {Catalogue} catalogue
 * @param {() => unknown} saved
 */
export function openWizard(catalogue, saved) {
  const form = new Form();
  const failure = h("div");
  const enabled = catalogue.builder_enabled;
  const input = h("textarea", { rows: 5, autofocus: true, disabled: !enabled, placeholder: t("wizard.example") });
  const propose = h("button", { class: "primary", disabled: !enabled }, t("wizard.propose"));
  const submit = async () => {
    fill(failure);
    fill(propose, t("wizard.waiting"));
    try {
      /** @type {{ draft: Partial<Profile>, reasons: string, adjustments: string[] }} */
      const { draft, reasons, adjustments } = await call("POST", "/builder", { description: form.text("work") });
      if (!dialog.open) return;
      dialog.close();
      openEditor(catalogue, draft, saved, [reasons, ...adjustments].join("\n"));
    } catch (error) {
      fill(failure, errorNotice(error, { protocol: "error.model" }));
      fill(propose, t("wizard.propose"));
    }
  };
  const dialog = openDialog({
    title: t("wizard"),
    size: "small",
    body: [!enabled && h("p", { class: "notice" }, t("wizard.off")), form.field("work", input), failure],
    actions: [button(t("cancel"), () => dialog.close()), propose],
    submit,
  });
}

/**
 * @param {Profile} profile
 * @param {() => unknown} deleted
 */
export function confirmDelete(profile, deleted) {
  const failure = h("div");
  const submit = async () => {
    try {
      await call("DELETE", `/${profile.id}?revision=${profile.revision}`);
      dialog.close();
      toast(t("deleted"));
    } catch (error) {
      fill(failure, errorNotice(error, { conflict: "error.stale" }));
    }
    deleted();
  };
  const dialog = openDialog({
    title: t("delete.title", profile.name),
    size: "small",
    body: [h("p", {}, t("delete.text")), failure],
    actions: [
      button(t("cancel"), () => dialog.close(), { autofocus: true }),
      h("button", { class: "primary danger" }, t("delete")),
    ],
    submit,
  });
}
