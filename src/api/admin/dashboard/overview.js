// The totals, the charts and the models.
import { plot } from "./chart.js";
import { $, bar, bytes, count, duration, element, note, rounded, tokenBar, update } from "./dom.js";

const percent = (share) => `${Math.floor(share * 1000) / 10}%`;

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

function modelEntry(model, largest) {
  const places = [[model.gpu_bytes, "computed", "on the GPU"], [model.host_bytes, "held", "in main memory"]];
  const used = places.filter(([amount]) => amount > 0).map(([amount, name, where]) => element("span", name, `${bytes(amount)} ${where}`));
  return element("div", "model",
    element("p", "", model.name),
    note(`${model.backend} · ${bytes(model.weight_bytes)} of weights · ${count(model.context)} tokens of context`),
    model.loaded && bar({ computed: model.gpu_bytes, held: model.host_bytes }, largest),
    model.loaded ? element("p", "counts note", ...used) : note("Not in memory; its next request loads it."),
    model.swaps && note("It takes turns in memory with another model."),
    model.no_images && note(`No images: ${model.no_images}.`));
}

function showModels(models) {
  const largest = Math.max(...models.map((model) => model.gpu_bytes + model.host_bytes));
  $("#model").textContent = models.map((model) => model.name).join(", ");
  update($("#models > div"), models.map((model) => modelEntry(model, largest)));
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

function describeState({ models, queue }) {
  if (models.some((model) => !model.loaded && model.waiting) && !models.some((model) => model.running)) return "loading the model";
  return models.some((model) => model.loaded) ? describeActivity(queue) : "unloaded";
}

export function showOverview(status, recent) {
  $("#state").textContent = describeState(status);
  showModels(status.models);
  showReuse(status.totals);
  showChart($("#prefill"), recent, "prefill_tps", currentSpeed(status.queue, "prefill"), rounded, " tokens/s");
  showChart($("#decode"), recent, "decode_tps", currentSpeed(status.queue, "decode"), rounded, " tokens/s");
  showChart($("#ttft"), recent, "ttft_seconds", null, duration, "");
}
