// The chat box.
import { $, element } from "./view.js";

async function* chunksOf(response) {
  if (!response.ok) throw new Error((await response.json()).error.message);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

export function startChat(call) {
  const [log, input, send] = [$("#messages"), $("#chat textarea"), $("#send")];
  let messages = [];
  let running = null;

  // Returns the reply, which may be incomplete.
  async function stream(history, signal) {
    const [reasoning, answer, ending] = ["message note", "message answer", "message note"].map((name) => element("div", name));
    log.append(reasoning, answer, ending);
    try {
      const body = JSON.stringify({ messages: history, stream: true });
      for await (const chunk of chunksOf(await call("v1/chat/completions", { method: "POST", body, signal }))) {
        if (chunk.error) throw new Error(chunk.error.message);
        const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
        reasoning.append(chunk.choices[0]?.delta.reasoning_content ?? "");
        answer.append(chunk.choices[0]?.delta.content ?? "");
        const t = chunk.timings;
        if (t) ending.append(`${t.cache_n} tokens reused, ${t.predicted_per_second.toFixed(1)} tokens/s`);
        if (following) log.scrollTop = log.scrollHeight;
      }
    } catch (error) {
      ending.append(signal.aborted ? "Stopped." : element("span", "bad", error.message));
    }
    return { role: "assistant", content: answer.textContent, reasoning_content: reasoning.textContent };
  }

  async function ask() {
    const history = messages;
    const question = { role: "user", content: input.value };
    input.value = "";
    log.append(element("div", "message user", question.content));
    log.scrollTop = log.scrollHeight;
    running = new AbortController();
    send.textContent = "Stop";
    const reply = await stream([...history, question], running.signal);
    if (reply.content) history.push(question, reply);
    running = null;
    send.textContent = "Send";
  }

  $("#chat form").addEventListener("submit", (event) => {
    event.preventDefault();
    if (running) running.abort();
    else if (input.value.trim()) ask();
  });
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!running) input.form.requestSubmit();
  });
  $("#clear").addEventListener("click", () => {
    running?.abort();
    messages = [];
    log.replaceChildren();
  });
}
