// Polls the server, and handles the API key and the theme.
import { showChatModels, startChat } from "./chat.js";
import { showConnection, showDisk, startControls } from "./controls.js";
import { $ } from "./dom.js";
import { showOverview } from "./overview.js";
import { showHistory, showQueue } from "./requests.js";
import { call, hasKey } from "./server.js";

const POLL_MS = 1000;

function askForKey() {
  $("#login-error").textContent = hasKey() ? "That is not the key." : "";
  $("#state").textContent = "locked";
  $("main").hidden = true;
  $("#login").hidden = false;
  $("#key").focus();
}

let ready = false;
let history = null;
let historyVersion = null; // Changes when a request ends or is refused, and when the cache is cleared.

// Returns whether to keep polling.
async function refresh() {
  ready ||= (await call("health")).ok; // A probe that fails leaves no line in the log.
  if (!ready) {
    $("#state").textContent = "loading the model";
    return true;
  }
  const response = await call("v1/status");
  if (response.status === 401) {
    askForKey();
    return false;
  }
  if (!response.ok) throw new Error(response.statusText);
  const status = await response.json();
  const version = JSON.stringify([status.totals, status.cache?.epoch]);
  if (version !== historyVersion) {
    history = await (await call("v1/requests")).json();
    showHistory(history);
  }
  historyVersion = version;
  $("main").hidden = false;
  showOverview(status, history.data);
  showQueue(status.queue);
  showDisk(status.cache);
  showConnection();
  showChatModels(status.models);
  return true;
}

async function poll() {
  try {
    if (!document.hidden && !(await refresh())) return;
  } catch (error) {
    console.warn(error);
    ready = false;
    $("#state").textContent = "not answering";
  }
  setTimeout(poll, POLL_MS);
}

$("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("#key").value.trim());
  $("#login").hidden = true;
  poll();
});

const root = document.documentElement;
root.dataset.theme = localStorage.getItem("theme") ?? "";
$("#theme").addEventListener("click", () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.setItem("theme", root.dataset.theme);
});

addEventListener("changed", ({ detail: error }) => {
  $("#error").textContent = error;
  historyVersion = null;
  refresh().catch(console.warn);
});
$("#error").addEventListener("click", ({ target }) => (target.textContent = ""));

startControls();
startChat();
poll();
