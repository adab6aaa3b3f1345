/** A Dockerfile editor with line numbers, which shows each problem on its line. */

import { button, fill, h, sentence } from "./dom.js";
import { t } from "./i18n.js";
import { translate } from "./phrases.js";

/** @typedef {import("./api.js").Problem} Problem */

/**
 * A plain textarea does the editing. A copy of its lines lies beneath it, wraps the same way and carries the marks.
 * @param {HTMLTextAreaElement} input
 */
export function codeEditor(input) {
  const lines = h("div", { class: "lines", "aria-hidden": "true" });
  const list = h("ul", { class: "problems", "aria-live": "polite" });

  /** @param {number} number */
  const select = (number) => {
    const all = input.value.split("\n");
    const start = all.slice(0, number - 1).reduce((sum, line) => sum + line.length + 1, 0);
    input.focus();
    input.setSelectionRange(start, start + (all[number - 1]?.length ?? 0));
  };

  /** @param {Problem[]} problems */
  const mark = (problems) => {
    const rows = input.value.split("\n").map((text, index) => {
      const problem = problems.find(({ line }) => line === index + 1);
      // The line has room for the cause. The list below adds the remedy.
      const cause = problem && translate(problem.message).split("; ")[0].replaceAll("`", "");
      return h("div", { class: problem && "flagged" }, text || " ", cause && h("em", {}, cause));
    });
    fill(lines, ...rows);
    const items = problems.map(({ line, message }) =>
      h("li", {}, !!line && button(t("line", line), () => select(line), { class: "link" }), sentence(message))
    );
    fill(list, ...items);
    input.ariaInvalid = String(problems.length > 0);
  };

  // Marks go at the first keystroke, since the lines may have moved. The next check brings back those that remain.
  input.addEventListener("input", () => mark([]));
  mark([]);
  return { element: h("div", {}, h("div", { class: "code" }, lines, input), list), mark };
}
