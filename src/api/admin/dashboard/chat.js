// The chat box. Its turns are kept in the tab's storage, so they outlast a reload and end with the tab.
import { $, element, update } from "./dom.js";
import { renderMarkdown } from "./markdown.js";
import { call, checked } from "./server.js";

// Each is { question, images, reasoning, answer, ending, failed }. The images are data: URLs.
let turns = JSON.parse(sessionStorage.getItem("chat")) ?? [];
let attached = [];
let running = null;

function save() {
  try {
    sessionStorage.setItem("chat", JSON.stringify(turns));
  } catch {
    // The storage holds a few megabytes, which images can fill.
    const note = (turn) => "\n[An image was too large to keep.]".repeat(turn.images.length);
    sessionStorage.setItem("chat", JSON.stringify(turns.map((turn) => ({ ...turn, question: turn.question + note(turn), images: [] }))));
  }
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

function questionOf({ question, images }) {
  const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text: question }];
  return { role: "user", content: images.length ? parts : question };
}

// A turn that got no answer is shown, and is not sent again.
function messagesFor(turn) {
  const answered = turns.filter((earlier) => earlier.answer);
  const history = answered.flatMap((t) => [questionOf(t), { role: "assistant", content: t.answer, reasoning_content: t.reasoning }]);
  return [...history, questionOf(turn)];
}

const thumbnail = (url) => Object.assign(element("img", "thumbnail"), { src: url, alt: "An attached image" });

// Adds the turn to the page, and returns a function that draws its reply.
function addTurn(turn) {
  const log = $("#messages");
  const [thoughts, answer, ending] = [element("div", "message note"), element("div", "message answer"), element("div", "message note")];
  const reasoning = element("details", "reasoning", element("summary", "note", "Reasoning"), thoughts);
  log.append(element("div", "message user", ...turn.images.map(thumbnail), turn.question), reasoning, answer, ending);
  const draw = () => {
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    reasoning.hidden = !turn.reasoning;
    if (!answer.hasChildNodes()) reasoning.open = !turn.answer;
    thoughts.textContent = turn.reasoning;
    if (turn.answer) update(answer, [renderMarkdown(turn.answer)]);
    ending.replaceChildren(element("span", turn.failed ? "bad" : "", turn.ending));
    if (following) log.scrollTop = log.scrollHeight;
  };
  draw();
  log.scrollTop = log.scrollHeight;
  return draw;
}

async function stream(turn, signal, draw) {
  let frame = 0;
  const body = JSON.stringify({ model: $("#chat-model").value, messages: messagesFor(turn), stream: true });
  for await (const chunk of chunksOf(await checked(await call("v1/chat/completions", { method: "POST", body, signal })))) {
    if (chunk.error) throw new Error(chunk.error.message);
    turn.reasoning += chunk.choices[0]?.delta.reasoning_content ?? "";
    turn.answer += chunk.choices[0]?.delta.content ?? "";
    const t = chunk.timings;
    if (t) turn.ending = `${t.cache_n} tokens reused, ${t.predicted_per_second.toFixed(1)} tokens/s`;
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(draw);
  }
}

async function ask() {
  const turn = { question: $("#chat textarea").value, images: attached, reasoning: "", answer: "", ending: "" };
  $("#chat textarea").value = "";
  setAttached([]);
  turns.push(turn);
  const draw = addTurn(turn);
  running = new AbortController();
  $("#send").textContent = "Stop";
  try {
    await stream(turn, running.signal, draw);
  } catch (error) {
    Object.assign(turn, running.signal.aborted ? { ending: "Stopped." } : { ending: error.message, failed: true });
  }
  running = null;
  $("#send").textContent = "Send";
  draw();
  save();
}

function setAttached(urls) {
  attached = urls;
  const remover = (url, i) => Object.assign(element("button", "small", thumbnail(url), "Remove"),
    { type: "button", onclick: () => setAttached(attached.toSpliced(i, 1)) });
  $("#attached").replaceChildren(...urls.map(remover));
}

// Returns whether any of the files is an image.
function attach(files) {
  const images = [...files].filter((file) => file.type.startsWith("image/"));
  for (const file of images) {
    const reader = new FileReader();
    reader.onload = () => setAttached([...attached, reader.result]);
    reader.readAsDataURL(file);
  }
  return images.length > 0;
}

export function showChatModels(models) {
  const choice = $("#chat-model");
  update(choice, models.map((model) => new Option(model.name, model.name)));
  const remembered = sessionStorage.getItem("chat-model");
  if (choice.value !== remembered && models.some((model) => model.name === remembered)) choice.value = remembered;
  choice.hidden = models.length < 2;
  const blindness = models[choice.selectedIndex].no_images;
  $("#attach").disabled = Boolean(blindness);
  $("#attach").title = blindness ?? "Or paste or drop one";
}

export function startChat() {
  const input = $("#chat textarea");
  turns.forEach(addTurn);
  $("#chat form").addEventListener("submit", (event) => {
    event.preventDefault();
    if (running) running.abort();
    else if (input.value.trim() || attached.length) ask();
  });
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!running) input.form.requestSubmit();
  });
  $("#clear").addEventListener("click", () => {
    running?.abort();
    turns = [];
    save();
    $("#messages").replaceChildren();
  });
  addEventListener("pagehide", () => {
    if (running && turns.length) turns.at(-1).ending = "Stopped.";
    save();
  });
  $("#chat-model").addEventListener("change", ({ target }) => sessionStorage.setItem("chat-model", target.value));
  $("#attach").addEventListener("click", () => $("#files").click());
  $("#files").addEventListener("change", ({ target }) => {
    attach(target.files);
    target.value = "";
  });
  input.addEventListener("paste", (event) => attach(event.clipboardData.files) && event.preventDefault());
  $("#chat").addEventListener("dragover", (event) => event.preventDefault());
  $("#chat").addEventListener("drop", (event) => attach(event.dataTransfer.files) && event.preventDefault());
}
