// Python, C, CUDA and WGSL with a little colour.

import { html } from "./dom.js";

const KEYWORDS =
  "def class for in if else with return import from and or not None True False const static void struct while " +
  "asm volatile extern typedef inline fn let var";
const KINDS = ["comment", "text", "keyword", "literal", "call"];
const LONGEST_COLOURED = 200_000;

function coloured(text, isPython) {
  const parts = [
    isPython ? /#.*/.source : /\/\/.*/.source,
    /"(?:[^"\\\n]|\\.)*"?/.source,
    `\\b(?:${KEYWORDS.replaceAll(" ", "|")})\\b`,
    /\b\d[\w.]*/.source,
    /(?<=\b(?:sch|T)\.)\w+/.source,
  ];
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(new RegExp(parts.map((part) => `(${part})`).join("|"), "g"))) {
    const kind = KINDS[match.slice(1).findIndex(Boolean)];
    nodes.push(text.slice(end, match.index), html("span", { class: kind }, match[0]));
    end = match.index + match[0].length;
  }
  return [nodes, text.slice(end)];
}

export function code(text, isPython = true) {
  const block = html("pre", { tabindex: 0 }, text.length > LONGEST_COLOURED ? text : coloured(text, isPython));
  const onclick = async ({ target }) => {
    await navigator.clipboard.writeText(text);
    target.textContent = "Copied";
    setTimeout(() => (target.textContent = "Copy"), 1500);
  };
  // Browsers offer the clipboard only on loopback and over HTTPS.
  return html("div", { class: "code" }, navigator.clipboard && html("button", { onclick }, "Copy"), block);
}
