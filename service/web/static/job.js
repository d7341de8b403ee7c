// One job, live: its search, its winner and its failures.

import { ask, follow, isActive, query } from "./api.js";
import { Chart, ruleOf } from "./chart.js";
import { code } from "./code.js";
import { assignments, badge, card, counted, duration, empty, fill, html, moment, muted, problem } from "./dom.js";
import { redrawn, table, tabs } from "./dom.js";
import { namesOf } from "./lists.js";
import { Winner } from "./winner.js";

const [MOST_FASTEST, MOST_REASONS] = [8, 30];

const knobsOf = (trial) =>
  html("code", { class: "knobs" }, trial.candidate.map((part) => assignments(part.knobs ?? {})).join("; "));

function openTrial(root, trial) {
  const close = html("button", { onclick: () => dialog.close() }, "Close");
  const title = [
    html("h2", {}, `Trial ${trial.number}`),
    badge(trial.status),
    trial.latency_us && duration(trial.latency_us),
  ];
  const content = html(
    "div",
    { class: "stack" },
    html("div", { class: "bar" }, html("div", { class: "row" }, title), close),
    html("div", {}, ruleOf(trial), " ", knobsOf(trial)),
    trial.reason && problem(trial.reason),
    trial.schedule && code(trial.schedule),
  );
  const onclick = ({ target }) => target === dialog && dialog.close();
  const dialog = html("dialog", { onclick, onclose: () => dialog.remove() }, content);
  root.append(dialog);
  dialog.showModal();
}

// Reasons that differ only in their numbers are one cause.
function causesOf(trials) {
  const failed = trials.filter((trial) => trial.status !== "ok");
  const groups = Map.groupBy(failed, (trial) => `${trial.status} ${trial.reason?.replace(/\d[\d.e+-]*/g, "0")}`);
  return [...groups.values()].map((same) => [same.length, same[0]]).sort(([one], [other]) => other - one);
}

// The search for one function. A function with symbolic sizes has one for each sample.
class TaskPanel {
  node = html("div", { class: "stack" });
  // By sample.
  trials = new Map();

  constructor(root, signal, path, name) {
    const open = (trial) => openTrial(root, trial);
    const link = (trial) => html("button", { class: "link", onclick: () => open(trial) }, `Trial ${trial.number}`);
    const [samples, summary, fastest, failures] = Array.from({ length: 4 }, () => html("div"));
    this.winner = new Winner(signal, path, { function: name });
    this.chart = new Chart(signal, open);
    this.drawSamples = redrawn(samples, (labels) =>
      tabs(labels, labels.indexOf(this.sample), (at) => this.show(this.task, labels[at])),
    );
    this.drawSummary = redrawn(summary, ({ status, reason, is_reused, trials, seconds, scope }) => {
      if (is_reused) return empty("Answered from the database. To try more, submit it again with “Search on”.");
      const progress = trials ? `${counted(trials, "trial")} in ${seconds.toFixed(1)} s${scope}` : "No trials yet.";
      return [status === "failed" && problem(reason), muted(progress)];
    });
    this.drawFastest = redrawn(fastest, (trials) => {
      const rows = trials.map((trial) => [link(trial), duration(trial.latency_us), ruleOf(trial), knobsOf(trial)]);
      return rows.length > 0 && card("Fastest trials", table(["", ">Latency", "Rule", "Choices"], rows));
    });
    this.drawFailures = redrawn(failures, (causes) => {
      const reason = (trial) => html("span", { class: "reason" }, trial.reason);
      const rows = causes.map(([count, trial]) => [count, badge(trial.status), reason(trial), link(trial)]);
      return rows.length > 0 && card("Why trials failed", table([">Trials", "Status", "Reason", "First"], rows));
    });
    const search = card("Latency against trials", summary, this.chart.node);
    fill(this.node, samples, this.winner.figures, search, this.winner.listings, fastest, failures);
  }

  add(trial) {
    const sample = assignments(trial.sizes);
    if (!this.trials.has(sample)) this.trials.set(sample, []);
    this.trials.get(sample).push(trial);
  }

  show(task, sample = this.sample) {
    const entries = new Map(task.best?.dispatch.map((entry) => [assignments(entry.sizes), entry]));
    const samples = [...new Set([...this.trials.keys(), ...entries.keys()])];
    samples.sort(new Intl.Collator([], { numeric: true }).compare);
    Object.assign(this, { task, sample: sample ?? samples[0] });
    const [entry, trials] = [entries.get(this.sample), this.trials.get(this.sample) ?? []];
    this.drawSamples(samples);
    this.drawSummary({ ...task, scope: samples.length > 1 ? ", for all sizes together" : "" });
    if (entry) this.winner.show(task.best, entry);
    this.winner.figures.hidden = this.winner.listings.hidden = !entry;
    this.chart.show(trials, entry?.limit_us);
    const timed = trials.filter((trial) => trial.status === "ok");
    this.drawFastest(timed.sort((one, other) => one.latency_us - other.latency_us).slice(0, MOST_FASTEST));
    this.drawFailures(causesOf(trials).slice(0, MOST_REASONS));
  }
}

export function jobView(root, signal, _, id) {
  const path = `jobs/${id}`;
  const [heading, functions, body] = [html("div", { class: "stack" }), html("div"), html("div")];
  const panels = new Map();
  let [chosen, cursor, job] = [0];

  const cancel = () => ask(`${path}/cancel`, signal, {}).catch((error) => heading.append(problem(error.message)));
  const drawHeading = redrawn(heading, ({ names, status, place, notices }) => [
    html(
      "div",
      { class: "heading" },
      html("h1", {}, names),
      badge(status),
      muted(place),
      isActive({ status }) && html("button", { onclick: cancel }, "Cancel"),
    ),
    notices.map((notice) => html("div", { class: "notice" }, notice)),
  ]);
  const drawFunctions = redrawn(functions, (tasks) =>
    tabs(
      tasks.map(([name, status]) => [name, " ", badge(status)]),
      chosen,
      (at) => ((chosen = at), draw()),
    ),
  );
  const panelOf = (name) => panels.get(name) ?? panels.set(name, new TaskPanel(root, signal, path, name)).get(name);

  function draw() {
    const task = job.tasks[chosen];
    const panel = panelOf(task.function);
    const names = job.tasks.length > 3 ? counted(job.tasks.length, "function") : namesOf(job);
    document.title = `${names}: ${job.status} · Loomtune`;
    drawHeading({ ...job, names, place: `${job.target} · ${moment(job.created_at)}`, tasks: null });
    drawFunctions(job.tasks.map((each) => [each.function, each.status]));
    if (body.firstChild !== panel.node) fill(body, panel.node);
    panel.show(task);
  }

  fill(root, heading, functions, body);
  return follow(path, signal, async (changed) => {
    job = changed;
    for (let page; !page || page.has_more; cursor = page.cursor) {
      draw();
      page = await ask(`${path}/trials${query({ after: cursor, limit: 1000 })}`, signal);
      for (const trial of page.items) panelOf(trial.function).add(trial);
    }
    draw();
  });
}
