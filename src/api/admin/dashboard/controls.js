// The cards for connecting a client and for managing the store.
import { $, bar, bytes, count, element, note, update } from "./dom.js";
import { act, hasKey } from "./server.js";

const shellWord = (text) => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

export function showConnection() {
  const root = new URL(".", location.href).href.slice(0, -1);
  const values = {
    "#base-url": $("#api").value === "OpenAI" ? `${root}/v1` : root,
    "#launch": `qwarm launch ${$("#agent").value} --url ${shellWord(root)}${hasKey() ? " --api-key KEY" : ""}`,
  };
  for (const [field, value] of Object.entries(values)) if ($(field).textContent !== value) $(field).textContent = value;
}

// navigator.clipboard is missing over plain HTTP from another machine, and this is not.
function copy({ target }) {
  getSelection().selectAllChildren($(target.dataset.copies));
  if (!document.execCommand("copy")) return;
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
}

export function showDisk(cache) {
  $("#disk form").hidden = !cache;
  if (!cache) return update($("#disk > div"), [note("The cache is turned off.")]);
  const cap = cache.max_bytes ? ` of ${bytes(cache.max_bytes)}` : "";
  update($("#disk > div"), [element("div", "",
    element("p", "figure", bytes(cache.held_bytes), element("small", "", `${cap}, ${count(cache.checkpoints)} checkpoint${cache.checkpoints === 1 ? "" : "s"}`)),
    cache.max_bytes && bar({ held: cache.held_bytes }, cache.max_bytes),
    note(`${bytes(cache.written_bytes)} written, ${bytes(cache.evicted_bytes)} evicted`),
    cache.quarantined_bytes && element("p", "bad", `${bytes(cache.quarantined_bytes)} was damaged and set aside.`),
    !cache.writable && element("p", "bad", "Nothing can be saved now; the log says why."),
  )]);
}

// A bare number counts as GiB, since a cap of that many bytes would evict everything.
async function changeCap(event) {
  event.preventDefault();
  const text = $("#cap").value.trim();
  const size = /^[\d.]+$/.test(text) ? `${text} GiB` : text;
  if (await act("POST", "v1/cache/limits", { max_bytes: size })) $("#cap").value = "";
}

export function startControls() {
  for (const copier of document.querySelectorAll("[data-copies]")) copier.addEventListener("click", copy);
  $("#connect").addEventListener("change", showConnection);
  $("#disk form").addEventListener("submit", changeCap);
  $("#clear-store").addEventListener("click", () => {
    if (confirm("Remove every checkpoint of every model? All conversations are then computed again.")) act("DELETE", "v1/cache");
  });
}
