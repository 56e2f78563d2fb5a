// Polls the server, and handles the API key and the theme.
import { startChat } from "./chat.js";
import { $, show } from "./view.js";

const POLL_MS = 1000;

function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  // A header holds bytes, and the key may be any text.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key ?? ""));
  return fetch(path, { ...options, headers: key ? { Authorization: `Bearer ${bytes}` } : {} });
}

function askForKey() {
  $("#login-error").textContent = sessionStorage.getItem("key") ? "That is not the key." : "";
  $("#state").textContent = "locked";
  $("main").hidden = true;
  $("#login").hidden = false;
  $("#key").focus();
}

let ready = false;
let recent = [];
let recentVersion = null; // Changes when a request ends or the cache is cleared.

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
  if (version !== recentVersion) recent = (await (await call("v1/requests")).json()).data;
  recentVersion = version;
  $("main").hidden = false;
  show(status, recent);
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

startChat(call);
poll();
