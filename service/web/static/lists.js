// Jobs, workloads and workers.

import { ask, poll, query } from "./api.js";
import { assignments, badge, card, duration, empty, fill, html, moment, muted, redrawn, table, tabs } from "./dom.js";
import { Winner } from "./winner.js";

const STATUSES = [undefined, "queued", "running", "succeeded", "failed", "cancelled"];

export const namesOf = (job) => job.tasks.map((task) => task.function).join(", ");
export const jobLink = (job) => html("a", { class: "name", href: `#/jobs/${job.id}` }, namesOf(job));

// A finished job of one function is told by its latency.
export function statusOf(job) {
  const [{ best }, ...others] = job.tasks;
  return job.status === "succeeded" && best && !others.length ? muted(duration(best.latency_us)) : badge(job.status);
}

function listing(root, signal, title, filter, { heads, row, none, above }) {
  const [kind, body] = [title.toLowerCase(), html("div")];
  const link = (label, after) => html("a", { href: `#/${kind}${query({ ...filter, after })}` }, label);
  const draw = ({ items, cursor, has_more }) => [
    items.length ? table(heads, items.map(row)) : empty(none),
    (filter.after || has_more) &&
      html("p", { class: "row" }, filter.after && link("← Newest"), has_more && link("Older →", cursor)),
  ];
  document.title = `${title} · Loomtune`;
  fill(root, card(title, above, body));
  return poll(`${kind}${query({ ...filter, limit: 50 })}`, signal, redrawn(body, draw));
}

export function jobsView(root, signal, { status, after }) {
  const choose = (at) => (location.hash = `#/jobs${query({ status: STATUSES[at] })}`);
  const above = tabs(
    STATUSES.map((each) => each ?? "all"),
    STATUSES.indexOf(status),
    choose,
  );
  const row = (job) => {
    const best = job.tasks.length === 1 && job.tasks[0].best;
    const trials = job.tasks.reduce((sum, task) => sum + task.trials, 0);
    const place = [job.target, " ", muted(job.tasks[0].best?.device ?? job.device)];
    return [jobLink(job), badge(job.status), place, trials, best && duration(best.latency_us), moment(job.created_at)];
  };
  const heads = ["Functions", "Status", "Target", ">Trials", ">Best", ">Submitted"];
  return listing(root, signal, "Jobs", { status, after }, { heads, row, above, none: "No jobs here." });
}

// Most functions are called main, so their buffers tell them apart.
function signature(script) {
  const parameters = script.match(/def [^]*?\):\n/)?.[0] ?? "";
  const buffers = [...parameters.matchAll(/T\.Buffer\(\((.*?),?\)(?:, "(\w+)")?[,)]/g)];
  return buffers.map(([, shape, dtype = "float32"]) => `${dtype}[${shape.replaceAll('"', "")}]`).join(", ");
}

export function workloadsView(root, signal, { after }) {
  const row = ({ key, name, script, records, created_at }) => {
    const link = ({ target, device, latency_us }) => {
      const href = `#/workloads/${key}${query({ target, device })}`;
      return html("div", {}, html("a", { href }, duration(latency_us)), " ", muted(`${target} · ${device}`));
    };
    const title = html(records.length ? "a" : "span", { class: "name", href: `#/workloads/${key}` }, name);
    const found = records.length ? records.map(link) : muted("none yet");
    return [title, html("code", {}, signature(script)), found, moment(created_at)];
  };
  const heads = ["Function", "Buffers", "Records", ">First seen"];
  return listing(root, signal, "Workloads", { after }, { heads, row, none: "Nothing has been tuned yet." });
}

export async function workloadView(root, signal, { target, device }, key) {
  const best = await ask(`workloads/${key}/best${query({ target, device })}`, signal);
  const winner = new Winner(signal, `workloads/${key}`, { target: best.target, device: best.device });
  const labels = best.dispatch.map((entry) => assignments(entry.sizes));
  const name = best.script.match(/def ([^([]+)/)[1];
  document.title = `${name} · Loomtune`;
  const heading = html("div", { class: "heading" }, html("h1", {}, name), muted(signature(best.script)));
  const samples = tabs(labels, labels.indexOf(assignments(best.sizes)), (at) => winner.show(best, best.dispatch[at]));
  fill(root, heading, samples, winner.figures, winner.listings);
  winner.show(best, best);
}

export function workersView(root, signal, { after }) {
  const row = (worker) => [
    [worker.device, " ", muted(`${worker.target} · ${Math.round(worker.memory_bytes / 2 ** 30)} GiB`)],
    badge(worker.status),
    [worker.host, " ", muted(`pid ${worker.pid}`)],
    muted(worker.toolkit),
    moment(worker.started_at),
    moment(worker.seen_at),
  ];
  const heads = ["Device", "Status", "Host", "Toolkit", ">Started", ">Last seen"];
  return listing(root, signal, "Workers", { after }, { heads, row, none: "No worker has started yet." });
}
