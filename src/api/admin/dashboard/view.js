// Turns the server's state into the page. Text only ever enters it as text nodes.
import { plot } from "./chart.js";

export const $ = (selector) => document.querySelector(selector);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter((child) => child));
  return made;
}

const count = (n) => n.toLocaleString("en");
const rounded = (n) => count(n >= 100 ? Math.round(n) : Number(n.toPrecision(3)));
const duration = (s) => (s < 1 ? `${Math.round(s * 1000)}\u00a0ms` : `${rounded(s)}\u00a0s`);
const percent = (share) => `${Math.floor(share * 1000) / 10}%`;
const note = (text) => element("p", "note", text);

function bytes(n) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(n, 1)) / 10));
  return `${rounded(n / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

// `parts` maps a class to its amount.
function bar(parts, whole) {
  const made = element("div", "bar");
  for (const [name, amount] of Object.entries(parts)) {
    if (amount === 0) continue;
    const part = made.appendChild(element("span", name));
    part.style.width = `${(100 * amount) / whole}%`;
    part.style.flexShrink = 1;
  }
  return made;
}

const tokenBar = (r, whole) => bar({ reused: r.reused_tokens, computed: r.computed_tokens }, whole);

function showReuse(totals) {
  const { hits, misses, offered_tokens: offered, reused_tokens: reused } = totals;
  $("#hit-rate").textContent = totals.hit_rate === null ? "–" : percent(hits / (hits + misses));
  $("#hit-count").textContent = `${count(hits)} of ${count(hits + misses)} requests resumed`;
  $("#token-bar").replaceChildren(tokenBar(totals, offered));
  $("#token-counts").replaceChildren(
    element("span", "reused", `${count(reused)} reused`, offered && ` (${percent(reused / offered)})`),
    element("span", "computed", `${count(totals.computed_tokens)} computed`),
    element("span", "", `${count(totals.ahead_tokens)} computed in the background`),
  );
  const list = (where, points) => {
    const used = Object.entries(points).filter(([, n]) => n > 0);
    return used.length ? `${where}: ${used.map(([name, n]) => `${name} ${count(n)}`).join(", ")}. ` : "";
  };
  $("#hit-points").textContent =
    list("Hits in memory", totals.memory_hits) + list("Hits on disk", totals.disk_hits);
}

// One point per ended request, and a last one for the running requests.
function showChart(section, recent, key, current, format, unit) {
  const values = recent.map((r) => r[key]).filter((v) => v !== null).reverse();
  const latest = current ?? values.at(-1);
  const figure = latest === undefined ? ["–"] : [format(latest), element("small", "", unit, current ? " now" : " last")];
  section.replaceChildren(section.firstChild, element("p", "figure", ...figure), plot(values, current, format));
}

function describeJob(job) {
  const done = job.reused_tokens + job.computed_tokens;
  if (job.phase === "waiting") return `${count(job.prompt_tokens)} tokens, ${duration(job.seconds)}`;
  if (job.phase === "decode") return `${count(job.generated_tokens)} tokens written`;
  const left = job.prefill_tps ? `, ${Math.ceil((job.prompt_tokens - done) / job.prefill_tps)} s left` : "";
  return `${count(done)} of ${count(job.prompt_tokens)}${left}`;
}

function showQueue(queue) {
  const lines = queue.map((job) =>
    element("div", "line", element("span", "", job.ahead ? "background" : job.phase),
      tokenBar(job, job.prompt_tokens), element("span", "note", describeJob(job))));
  $("#queue > div").replaceChildren(...(lines.length ? lines : [note("Nothing is running.")]));
}

function showDisk(cache) {
  if (!cache) return $("#disk > div").replaceChildren(note("The cache is turned off."));
  const cap = cache.max_bytes ? ` of ${bytes(cache.max_bytes)}` : "";
  $("#disk > div").replaceChildren(element("div", "",
    element("p", "figure", bytes(cache.held_bytes), element("small", "", `${cap}, ${count(cache.checkpoints)} checkpoints`)),
    cache.max_bytes && bar({ held: cache.held_bytes }, cache.max_bytes),
    note(`${bytes(cache.written_bytes)} written, ${bytes(cache.evicted_bytes)} evicted`),
    cache.quarantined_bytes && element("p", "bad", `${bytes(cache.quarantined_bytes)} was damaged and set aside.`),
    !cache.writable && element("p", "bad", "Nothing can be saved now; the log says why."),
  ));
}

function explain(d) {
  const shared = `…${[...d.before.split("\n").slice(-2).join("\n")].slice(-80).join("")}`;
  const start = (text) => `${text.split("\n", 3).join("\n")}…`;
  return element("div", "",
    element("p", "", `The prompt differs from the cache at token ${count(d.token)}`, d.place && `, in ${d.place}`, "."),
    d.had && note("Cached"), d.had && element("pre", "had", shared, element("mark", "reused", start(d.had))),
    note("Sent"), element("pre", "got", shared, element("mark", "computed", start(d.got))),
    d.advice && element("p", "", d.advice));
}

function requestRow(r, longest) {
  const source = r.from === "disk" ? `a checkpoint on disk (${r.save_point})` : `memory (${r.from})`;
  const wait = r.ttft_seconds === null ? r.finish : duration(r.ttft_seconds);
  const row = element("details", "",
    element("summary", "line",
      element("span", "note", new Date(r.ended_at * 1000).toLocaleTimeString("en-GB")),
      tokenBar(r, longest),
      element("span", "note", `${count(r.reused_tokens)} reused, ${count(r.computed_tokens)} computed, ${wait}`),
      r.divergence && element("span", "cause", r.divergence.cause)),
    r.divergence && explain(r.divergence),
    element("div", "note",
      r.reused_tokens ? `Resumed from ${source}. ` : "Nothing was reused. ",
      `${count(r.generated_tokens)} tokens written; finish: ${r.finish}. ${r.id}`,
      r.error && element("p", "bad", r.error)));
  row.dataset.key = `${r.id} ${r.ended_at}`;
  return row;
}

let shownRecent = null;

// Redrawn only when the list changes, so that its text can be selected.
function showRecent(recent) {
  if (recent === shownRecent) return;
  shownRecent = recent;
  const list = $("#recent > div");
  const opened = new Set([...list.querySelectorAll("[open]")].map((row) => row.dataset.key));
  const longest = Math.max(...recent.map((r) => r.prompt_tokens));
  const rows = recent.map((r) => requestRow(r, longest));
  for (const row of rows) row.open = opened.has(row.dataset.key);
  list.replaceChildren(...(rows.length ? rows : [note("None yet.")]));
}

// The mean speed of the jobs in this phase, or null. Like the chart's other points, it is per request.
function currentSpeed(queue, phase) {
  const speeds = queue.filter((job) => job.phase === phase).map((job) => job[`${phase}_tps`]).filter((tps) => tps);
  return speeds.length ? speeds.reduce((a, b) => a + b) / speeds.length : null;
}

// Such as "prefill, decode ×3".
function describeActivity(queue) {
  const phases = ["prefill", "decode"].flatMap((phase) => {
    const jobs = queue.filter((job) => job.phase === phase).length;
    return jobs === 0 ? [] : [jobs === 1 ? phase : `${phase} ×${jobs}`];
  });
  return phases.join(", ") || "idle";
}

export function show(status, recent) {
  $("#model").textContent = `${status.model} · ${status.backend} · ${count(status.context)} tokens of context`;
  const unloaded = status.queue.length ? "loading the model" : "unloaded";
  $("#state").textContent = status.loaded ? describeActivity(status.queue) : unloaded;
  showReuse(status.totals);
  showChart($("#prefill"), recent, "prefill_tps", currentSpeed(status.queue, "prefill"), rounded, " tokens/s");
  showChart($("#decode"), recent, "decode_tps", currentSpeed(status.queue, "decode"), rounded, " tokens/s");
  showChart($("#ttft"), recent, "ttft_seconds", null, duration, "");
  showQueue(status.queue);
  showDisk(status.cache);
  showRecent(recent);
}
