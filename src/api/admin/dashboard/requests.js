// The lists of running, ended and refused requests.
import { $, button, count, duration, element, note, tokenBar, update } from "./dom.js";
import { act } from "./server.js";

const time = (r) => element("span", "note", new Date(r.ended_at * 1000).toLocaleTimeString("en-GB"));

// The program's name from its User-Agent, such as "claude-cli".
function clientName(r) {
  const name = r.client?.startsWith("Mozilla/") ? "browser" : r.client?.split(/[/ ]/, 1)[0];
  return Object.assign(element("span", "client", name || r.address || "–"), { title: r.client ?? "" });
}

const describeSender = (r) => `${r.client || "A client without a name"} at ${r.address}, to ${r.path}${r.model ? ` of ${r.model}` : ""}.`;

function describeJob(job) {
  const done = job.reused_tokens + job.computed_tokens;
  if (job.phase === "waiting") return `${count(job.prompt_tokens)} tokens, ${duration(job.seconds)}`;
  if (job.phase === "decode") return `${count(job.generated_tokens)} tokens written`;
  const left = job.prefill_tps ? `, ${Math.ceil((job.prompt_tokens - done) / job.prefill_tps)} s left` : "";
  return `${count(done)} of ${count(job.prompt_tokens)}${left}`;
}

function jobRow(job) {
  const cancel = button("Cancel", () => act("DELETE", `v1/requests/${encodeURIComponent(job.id)}`));
  const row = element("div", "line", element("span", ""), clientName(job), element("div", ""),
    element("span", "result", element("span", "note"), !job.ahead && cancel));
  row.dataset.id = job.id;
  return row;
}

// A row lasts as long as its job, so that its button is not replaced during a click.
export function showQueue(queue) {
  const list = $("#queue > div");
  const rows = queue.map((job) => {
    const row = (job.id && [...list.children].find((old) => old.dataset.id === job.id)) || jobRow(job);
    row.children[0].textContent = job.ahead ? "background" : job.phase;
    row.children[2].replaceWith(tokenBar(job, job.prompt_tokens));
    row.querySelector(".note").textContent = describeJob(job);
    return row;
  });
  for (const old of [...list.children]) if (!rows.includes(old)) old.remove();
  list.append(...(rows.length ? rows.filter((row) => !row.parentNode) : [note("Nothing is running.")]));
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

function forget(r) {
  if (confirm("Remove this conversation from memory and from the disk? If it goes on, it is computed again."))
    act("DELETE", `v1/cache/conversations/${r.conversation}`);
}

function endedRow(r, longest) {
  const source = r.from === "disk" ? `a checkpoint on disk (${r.save_point})` : `memory (${r.from})`;
  const wait = r.ttft_seconds === null ? r.finish : duration(r.ttft_seconds);
  const row = element("details", "",
    element("summary", "line", time(r), clientName(r), tokenBar(r, longest),
      element("span", "result note", `${count(r.reused_tokens)} reused, ${count(r.computed_tokens)} computed, ${wait}`),
      r.divergence && element("span", "cause", r.divergence.cause)),
    r.divergence && explain(r.divergence),
    element("div", "",
      note(describeSender(r)),
      note(r.reused_tokens ? `Resumed from ${source}. ` : "Nothing was reused. ",
        `${count(r.generated_tokens)} tokens written; finish: ${r.finish}. ${r.id}`),
      r.error && element("p", "bad", r.error),
      r.conversation && element("div", "row", button("Forget this conversation", () => forget(r)))));
  row.dataset.key = `${r.id} ${r.ended_at}`;
  return row;
}

function refusedRow(r) {
  return element("div", "line", time(r), clientName(r),
    element("span", "why", element("span", "bad", `${r.status} `), r.path, note(r.message ?? r.reason)));
}

export function showHistory({ data: ended, refused }) {
  const list = $("#recent > div");
  const opened = new Set([...list.querySelectorAll("[open]")].map((row) => row.dataset.key));
  const longest = Math.max(...ended.map((r) => r.prompt_tokens));
  const rows = ended.map((r) => endedRow(r, longest));
  for (const row of rows) row.open = opened.has(row.dataset.key);
  update(list, rows.length ? rows : [note("None yet.")]);
  $("#refused").hidden = refused.length === 0;
  update($("#refused > div"), refused.map(refusedRow));
}
