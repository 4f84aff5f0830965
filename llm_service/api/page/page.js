// Text from the server reaches the document only through textContent and append, never as markup.

const STAGES = {
  transfer: ["Upload", "The rest of the time that this browser measured: sending, parsing and the way back."],
  fetch: ["Fetch", "Getting each file's bytes."],
  plan: ["Plan", "Reading headers, laying out the prompt and tokenising it."],
  queue: ["Queue", "Waiting for a turn in the language model."],
  encode_wait: ["Encoder wait", "Waiting for units. Encoding that overlapped prefill is not in it."],
  prefill: ["Prefill", "Reading the prompt."],
  decode: ["Decode", "Writing the answer."],
};
const ORIGINS = {
  remote: "Encoded by an encoder service.",
  local: "Encoded by the language service itself.",
  cached: "Taken from an embedding cache.",
  skipped: "Not needed, because the KV cache held that part of the prompt.",
};

const $ = (selector, root = document) => root.querySelector(selector);
let messages = []; // the turns that were answered
let attachments = [];
let running = null; // the AbortController of the request under way

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function notify(text) {
  Object.assign($("#notice"), { textContent: text, hidden: !text });
}

// Files

/** From the bytes, since names and types are often wrong. The server has the last word. */
async function kindOf(file) {
  const read = async (blob) => new TextDecoder("latin1").decode(await blob.arrayBuffer());
  const head = await read(file.slice(0, 1 << 20));
  if (/^GIF8/.test(head)) return head.includes("NETSCAPE2.0") ? "video" : "image";
  if (/^(ÿØÿ|.PNG|BM|II\*\0|MM\0\*|RIFF....WEBP|....ftyp(hei|hev|avi|m[is]f1))/s.test(head)) return "image";
  if (/^(ID3|fLaC|FORM|caff|#!AMR|R(IFF|F64)....WAVE|ÿ[à-ÿ])/s.test(head)) return "audio";
  if (/^OggS/.test(head)) return head.includes("theora") ? "video" : "audio";
  if (/^\x1aEß£/.test(head)) return /V_(MPEG|VP|AV1|MS|[A-Z]{4})/.test(head.slice(0, 1 << 14)) ? "video" : "audio";
  if (/^....(ftyp|moov|mdat|wide|free)/s.test(head)) {
    const index = head + (await read(file.slice(-(1 << 23))));
    return /hdlr.{8}soun/s.test(index) && !/hdlr.{8}vide/s.test(index) ? "audio" : "video";
  }
  return /^(RIFF....AVI |FLV)/s.test(head) ? "video" : (file.type.match(/^(video|audio)/)?.[0] ?? "image");
}

function attach(files) {
  for (const file of files) {
    const remove = element("button", { type: "button", ariaLabel: `Remove ${file.name}` }, "×");
    const attachment = { file, kind: kindOf(file), figure: element("figure", { title: file.name }, remove) };
    remove.onclick = () => {
      attachments = attachments.filter((other) => other !== attachment);
      attachment.figure.remove();
    };
    attachments.push(attachment);
    $("#attachments").append(attachment.figure);
    attachment.kind.catch(() => "image").then((kind) => {
      const tag = kind === "image" || file.type === "image/gif" ? "img" : kind;
      const preview = element(tag, { src: URL.createObjectURL(file), alt: file.name, controls: true });
      preview.onerror = () => preview.replaceWith(element("figcaption", {}, file.name)); // as for HEIC
      attachment.figure.prepend(preview);
    });
  }
  $("#question").focus();
}

async function toPart({ file, kind }) {
  const reader = new FileReader();
  await new Promise((resolve) => {
    reader.onloadend = resolve;
    reader.readAsDataURL(file);
  });
  if (!reader.result) throw new Error(`This browser cannot read ${file.name}. For a very large file, use epd chat.`);
  const type = `${await kind}_url`;
  return { type, [type]: { url: reader.result } };
}

// The server

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if ($("#key").value) headers.Authorization = `Bearer ${$("#key").value.trim()}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    $("#unlock").hidden = false;
    $("#key").focus();
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with HTTP status ${response.status}.`);
}

function explain(error) {
  return error instanceof TypeError ? "The server cannot be reached, or the connection broke." : error.message;
}

async function connect() {
  try {
    $("#model").textContent = (await (await call("v1/models")).json()).data[0].id;
    $("#unlock").hidden = true;
    notify("");
  } catch (error) {
    $("#model").textContent = "Not connected";
    notify(explain(error));
  }
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((event) => event.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice(6));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The answer broke off.");
}

// A turn

function duration(ms) {
  return ms >= 1000 ? `${(ms / 1000).toFixed(2)} s` : `${ms.toFixed(ms < 10 ? 1 : 0)} ms`;
}

function showWork(aside, { epd, usage }, elapsed) {
  const served = Object.values(epd.timings_ms).reduce((sum, ms) => sum + ms, 0);
  const total = Math.max(elapsed, served);
  const timings = { ...epd.timings_ms, transfer: total - served };
  let start = 0;
  for (const stage of new Set([...Object.keys(STAGES), ...Object.keys(timings)])) {
    const [label, title] = STAGES[stage] ?? [stage, ""];
    const ms = timings[stage] ?? 0;
    const bar = element("i");
    Object.assign(bar.style, { marginLeft: `${(100 * start) / total}%`, width: `${(100 * ms) / total}%` });
    const cells = [label, bar, duration(ms)].map((cell) => element("span", {}, cell));
    $(".timeline", aside).append(element("div", { className: `stage ${stage}`, title }, ...cells));
    start += ms;
  }
  const perSquare = Math.max(1, Object.values(epd.units).reduce((sum, count) => sum + count, 0) / 100);
  for (const [origin, title] of Object.entries(ORIGINS)) {
    const count = epd.units[origin];
    const squares = Array.from({ length: Math.ceil(count / perSquare) }, () => element("i", { className: origin }));
    $(".squares", aside).append(...squares);
    $(".units", aside).append(element("span", { className: count ? origin : `${origin} none`, title }, `${count} ${origin}`));
  }
  $(".total", aside).textContent = duration(total);
  $(".usage", aside).textContent =
    `${usage.prompt_tokens} tokens in (${usage.prompt_tokens_details.cached_tokens} reused), ${usage.completion_tokens} out`;
  aside.hidden = false;
}

/** Streams an answer into `turn`. */
async function answer(turn, question, signal) {
  const request = { messages: [...messages, question], temperature: 0, stream: true, stream_options: { include_usage: true } };
  const body = JSON.stringify(request);
  const start = performance.now();
  for await (const chunk of chunksOf(await call("v1/chat/completions", { method: "POST", body, signal }))) {
    const following = innerHeight + scrollY > document.body.scrollHeight - 60;
    const { delta, finish_reason } = chunk.choices[0] ?? {};
    for (const [name, text] of [[".reasoning", delta?.reasoning_content], [".answer", delta?.content]]) {
      if (text) $(name, turn).append($(name, turn).textContent ? text : text.trimStart());
    }
    if (delta?.reasoning_content) $(".thinking", turn).hidden = false;
    if (finish_reason === "length") $(".note", turn).append("The answer reached the limit on its length.\n");
    for (const text of chunk.epd?.transcripts ?? []) $(".note", turn).append(`Heard: “${text}”\n`);
    if (chunk.epd) showWork($("aside", turn), chunk, performance.now() - start);
    if (following) scrollTo(0, document.body.scrollHeight);
  }
}

async function ask() {
  const [sent, history] = [attachments, messages];
  const text = $("#question").value.trim() || (sent.length ? $("#question").placeholder : "");
  if (!text) return;
  const turn = $("#turn").content.firstElementChild.cloneNode(true);
  $(".media", turn).append(...sent.map(({ figure }) => figure));
  $(".question", turn).textContent = text;
  $(".answer", turn).classList.add("waiting");
  $("#turns").append(turn);
  scrollTo(0, document.body.scrollHeight);
  [attachments, $("#question").value, $("#send").textContent, running] = [[], "", "Stop", new AbortController()];
  notify("");
  const question = { role: "user" };
  try {
    question.content = [...(await Promise.all(sent.map(toPart))), { type: "text", text }];
    await answer(turn, question, running.signal);
  } catch (error) {
    const stopped = running.signal.aborted;
    const name = (part, index) => sent[index]?.file.name ?? part;
    const reason = explain(error).replace(new RegExp(`messages\\[${history.length}\\]\\.content\\[(\\d+)\\]`), name);
    if (turn.isConnected && !$(".answer", turn).textContent) {
      // Nothing came of it, so it goes back to be changed or sent again.
      attachments.unshift(...sent);
      $("#attachments").prepend(...sent.map(({ figure }) => figure));
      $("#question").value ||= text;
      notify(stopped ? "" : reason);
      return turn.remove();
    }
    $(".note", turn).append(element("span", { className: stopped ? "" : "error" }, stopped ? "Stopped." : reason));
  } finally {
    $(".answer", turn).classList.remove("waiting");
    [$("#send").textContent, running] = ["Send", null];
  }
  const reasoning_content = $(".reasoning", turn).textContent || undefined;
  history.push(question, { role: "assistant", content: $(".answer", turn).textContent, reasoning_content });
}

// Events

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  running ? running.abort() : ask();
};
$("#question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) ask();
};
$("#unlock").onsubmit = (event) => {
  event.preventDefault();
  connect();
};
$("#clear").onclick = () => {
  running?.abort();
  for (const preview of $("#turns").querySelectorAll("[src]")) URL.revokeObjectURL(preview.src);
  $("#turns").replaceChildren();
  messages = [];
};
$("#attach").onclick = $("#welcome").onclick = () => $("#files").click();
$("#files").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
};
document.onpaste = (event) => attach(event.clipboardData.files);
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.toggle("dropping", event.type === "dragover");
  if (event.type === "drop") attach(event.dataTransfer.files);
};
connect();
