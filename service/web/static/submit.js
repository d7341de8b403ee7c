// The form that submits a module.

import { ask, poll } from "./api.js";
import { card, empty, fill, html, muted, problem, redrawn } from "./dom.js";
import { jobLink, statusOf } from "./lists.js";

const EXAMPLE = `@T.prim_func(s_tir=True)
def squared_norm(x: T.Buffer((1024, 2048), "float32"), y: T.Buffer((1024,), "float32")):
    for i, j in T.grid(1024, 2048):
        with T.sblock("y"):
            row, column = T.axis.remap("SR", [i, j])
            with T.init():
                y[row] = T.float32(0)
            y[row] = y[row] + x[row, column] * x[row, column]
`;

const field = (label, control) => html("label", {}, label, control);

// Says why the module was refused, and takes the editor to the line.
function refusal(failure, editor) {
  const lines = editor.value.split("\n");
  const line = lines[failure.line - 1];
  if (line === undefined) return problem(failure.message);
  const start = lines.slice(0, failure.line - 1).reduce((sum, each) => sum + each.length + 1, 0);
  editor.focus();
  editor.selectionStart = editor.selectionEnd = start + (failure.column ?? 1) - 1;
  editor.scrollTop = (failure.line - 5) * parseFloat(getComputedStyle(editor).lineHeight);
  const caret = failure.column && `\n${line.slice(0, failure.column - 1).replace(/[^\t]/g, " ")}^`;
  return problem(html("b", {}, `Line ${failure.line}: `), failure.message, html("pre", {}, line, caret));
}

function moduleForm(signal) {
  const placeholder = "Paste TVMScript, as any release of TVM prints it, or drop a file here.";
  const editor = html("textarea", { name: "module", "aria-label": "Module", placeholder, required: "", wrap: "off" });
  const setText = (text) => sessionStorage.setItem("module", (editor.value = text));
  Object.assign(editor, { spellcheck: false, value: sessionStorage.getItem("module") ?? "" });
  signal.addEventListener("abort", () => setText(editor.value));
  addEventListener("pagehide", () => setText(editor.value), { signal });
  const outcome = html("div");
  editor.addEventListener("drop", async (event) => {
    const [file] = event.dataTransfer.files;
    if (!file) return;
    event.preventDefault();
    const text = await file.text().catch(() => null);
    const isText = text !== null && !text.includes("\0");
    if (isText) editor.value = text;
    fill(outcome, !isText && problem(`${file.name} is not a text file: drop TVMScript, such as mod.script() prints.`));
  });

  const button = html("button", { class: "primary", title: "Ctrl+Enter" }, "Tune");
  const onsubmit = async (event) => {
    event.preventDefault();
    if (button.disabled) return;
    button.disabled = true;
    const fields = Object.fromEntries([...new FormData(form)].filter(([, value]) => value));
    try {
      location.hash = `#/jobs/${(await ask("jobs", signal, fields)).id}`;
    } catch (failure) {
      fill(outcome, refusal(failure, editor));
    }
    button.disabled = false;
  };
  const onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && form.requestSubmit();
  const targets = ["", "cuda", "cpu", "webgpu"].map((value) => html("option", { value }, value || "automatic"));
  const options = [
    field("Target", html("select", { name: "target" }, targets)),
    field("Function", html("input", { name: "function", placeholder: "all" })),
    field("Sizes", html("input", { name: "shape", placeholder: "n=128,4096" })),
    field("Seconds", html("input", { name: "seconds", type: "number", min: 0, step: "any", placeholder: "automatic" })),
    field("Trials", html("input", { name: "trials", type: "number", min: 1, placeholder: "automatic" })),
  ];
  const more = [html("input", { name: "more", type: "checkbox" }), "Search on, even if the database has an answer"];
  // As typing, so that undo brings back what was there.
  const useExample = () => (editor.select(), document.execCommand("insertText", false, EXAMPLE));
  const example = html("button", { type: "button", onclick: useExample }, "Use an example");
  const actions = html("div", { class: "row" }, html("label", { class: "check" }, more), example, button);
  const form = html(
    "form",
    { class: "stack", onsubmit, onkeydown },
    editor,
    outcome,
    html("div", { class: "fields" }, options),
    actions,
  );
  return form;
}

const brief = (rows) =>
  html(
    "ul",
    { class: "brief" },
    rows.map((row) => html("li", {}, row)),
  );

function recentJobs({ items }) {
  return items.length ? brief(items.map((job) => [jobLink(job), statusOf(job)])) : empty("No jobs yet.");
}

function liveDevices({ items }) {
  const live = items.filter(({ status }) => status === "idle" || status === "busy");
  const groups = [...Map.groupBy(live, ({ target, device }) => `${target} · ${device}`)];
  const idle = (workers) => workers.filter(({ status }) => status === "idle").length;
  const rows = groups.map(([name, workers]) => [
    html("span", {}, name),
    muted(`${idle(workers)}/${workers.length} idle`),
  ]);
  return rows.length
    ? brief(rows)
    : empty("No worker is running. Start one with ", html("code", {}, "loomtune worker"), ".");
}

export function submitView(root, signal) {
  const [jobs, devices] = [html("div"), html("div")];
  const side = html("div", { class: "stack" }, card("Devices", devices), card("Recent jobs", jobs));
  fill(root, html("div", { class: "columns" }, card("Tune a module", moduleForm(signal)), side));
  return Promise.all([
    poll("jobs?limit=8", signal, redrawn(jobs, recentJobs)),
    poll("workers", signal, redrawn(devices, liveDevices)),
  ]);
}
