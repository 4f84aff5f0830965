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
const PROGRESS = ":is(.heard, .reasoning, .answer):not(:empty)"; // what a stopped turn is kept for
// Keeps this page's uploads and cached work apart from other people's.
const SALT = randomId();
const SESSION = randomId(); // by which a router keeps the page on one replica

const $ = (selector, root = document) => root.querySelector(selector);
let history = []; // the turns that were answered: { text, sent, transcripts, notes, reply }
let attachments = [];
let running = null; // the AbortController of the request under way

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function randomId() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}

function notify(text) {
  Object.assign($("#notice"), { textContent: text, hidden: !text });
}

// Files

/** From the bytes, since names and types are often wrong. The server has the last word. */
async function kindOf(file) {
  const read = async (blob) => new TextDecoder("latin1").decode(await blob.arrayBuffer());
  const head = await read(file.slice(0, 1 << 20));
  if (/^%PDF-/.test(head)) return "document";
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
    const figure = element("figure", { title: file.name }, remove);
    const attachment = { file, figure, kind: kindOf(file).catch(() => "image"), id: upload(file) };
    remove.onclick = () => {
      attachments = attachments.filter((other) => other !== attachment);
      figure.remove();
      discard(attachment);
    };
    attachments.push(attachment);
    $("#attachments").append(figure);
    attachment.kind.then((kind) => figure.prepend(preview(file, kind)));
  }
  if (files.length) $("#question").focus();
}

function preview(file, kind) {
  const caption = element("figcaption", {}, file.name);
  if (kind === "document") return caption;
  const tag = kind === "image" || file.type === "image/gif" ? "img" : kind;
  const shown = element(tag, { src: URL.createObjectURL(file), alt: file.name, controls: true });
  shown.onerror = () => shown.replaceWith(caption); // as for HEIC
  return shown;
}

/** The server starts encoding while the question is typed. Without an id, the file goes with the question. */
async function upload(file) {
  const body = new FormData();
  body.append("purpose", "user_data");
  body.append("cache_salt", SALT);
  body.append("file", file);
  try {
    return (await (await call("v1/files", { method: "POST", body })).json()).id;
  } catch {
    return null;
  }
}

async function discard({ figure, id }) {
  URL.revokeObjectURL($("[src]", figure)?.src);
  if (await id) call(`v1/files/${await id}`, { method: "DELETE" }).catch(() => {}); // it expires anyway
}

async function toPart({ file, kind, id }) {
  if (await id) return { type: "file", file: { file_id: await id } };
  const reader = new FileReader();
  await new Promise((resolve) => {
    reader.onloadend = resolve;
    reader.readAsDataURL(file);
  });
  if (!reader.result) throw new Error(`This browser cannot read ${file.name}.`);
  if ((await kind) === "document") return { type: "file", file: { file_data: reader.result } };
  const type = `${await kind}_url`;
  return { type, [type]: { url: reader.result } };
}

// The server

async function call(path, options = {}) {
  const headers = { "X-Session-Id": SESSION };
  if (typeof options.body === "string") headers["Content-Type"] = "application/json";
  const key = $("#key").value.trim();
  if (key) headers.Authorization = `Bearer ${key.replace(/[^ -ÿ]/g, "?")}`; // a header takes no other characters
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    $("#unlock").hidden = false;
    $("#key").focus();
  }
  const { message, code } = (await response.json().catch(() => null))?.error ?? {};
  const error = new Error(message ?? `The server answered with HTTP status ${response.status}.`);
  throw Object.assign(error, { code, status: response.status });
}

function explain(error) {
  return error instanceof TypeError ? "The server cannot be reached, or the connection broke." : error.message;
}

async function connect() {
  const verdict = (textContent, className = "") => Object.assign($("#verdict"), { textContent, className });
  const hasKey = Boolean($("#key").value.trim());
  verdict("");
  try {
    $("#model").textContent = (await (await call("v1/models")).json()).data[0].id;
    $("#unlock").hidden = true;
    notify("");
    if (hasKey) verdict("The key is right.");
    $("#question").focus();
  } catch (error) {
    $("#model").textContent = "Not connected";
    if (error.status !== 401) return notify(explain(error));
    if (hasKey) verdict("That key is wrong.", "error");
    notify("This server needs its API key. Enter it at the top of the page.");
    $("#key").select();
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

function describeSaving({ remote, local, cached, skipped }) {
  const reasons = [];
  if (skipped) reasons.push("“skipped” means that the model still held it from an earlier turn");
  if (cached) reasons.push("“cached” means that it was encoded earlier, as it is on being attached");
  if (!reasons.length) return "";
  return `${remote + local ? "Some of the" : "The"} media was not encoded again: ${reasons.join(", and ")}.`;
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
  $(".saving", aside).textContent = describeSaving(epd.units);
  $(".total", aside).textContent = duration(total);
  $(".usage", aside).textContent =
    `${usage.prompt_tokens} tokens in (${usage.prompt_tokens_details.cached_tokens} reused), ${usage.completion_tokens} out`;
  aside.hidden = false;
}

/** Makes a change to the page, and keeps the page's end in view if it was. */
function follow(change) {
  const wasAtEnd = innerHeight + scrollY > document.body.scrollHeight - 60;
  change();
  if (wasAtEnd) scrollToEnd();
}

function scrollToEnd() {
  scrollTo(0, document.body.scrollHeight);
}

/** Sends the conversation. Files that the server no longer holds go with it instead. */
async function post(turns, signal) {
  const messages = [];
  for (const { text, sent, reply } of turns) {
    messages.push({ role: "user", content: [...(await Promise.all(sent.map(toPart))), { type: "text", text }] });
    if (reply) messages.push(reply);
  }
  const request = { messages, temperature: 0, cache_salt: SALT, stream: true, stream_options: { include_usage: true } };
  try {
    return await call("v1/chat/completions", { method: "POST", body: JSON.stringify(request), signal });
  } catch (error) {
    const uploaded = turns.flatMap(({ sent }) => sent).filter(({ id }) => id);
    if (error.code !== "file_not_found" || !uploaded.length) throw error;
    for (const attachment of uploaded) attachment.id = null;
    return post(turns, signal);
  }
}

/** The server lists what it heard and noted over the whole conversation. A turn shows its own share. */
function showNews(view, turn, earlier, chunk) {
  const own = (name) => chunk[name]?.slice(earlier.flatMap((other) => other[name]).length) ?? [];
  for (const text of own("transcripts")) {
    turn.transcripts.push(text);
    $(".heard", view).append(text ? `Heard: “${text}”\n` : "No speech was heard.\n");
  }
  for (const note of own("notes")) {
    turn.notes.push(note);
    $(".heard", view).append(`${nameFile(note, [...earlier, turn])}\n`);
  }
}

function showChunk(view, chunk, elapsed) {
  const { delta, finish_reason } = chunk.choices[0] ?? {};
  for (const [name, text] of [[".reasoning", delta?.reasoning_content], [".answer", delta?.content]]) {
    if (text) $(name, view).append($(name, view).textContent ? text : text.trimStart());
  }
  if (delta?.reasoning_content) $(".thinking", view).hidden = false;
  if (finish_reason === "length") $(".note", view).append("The answer reached the limit on its length.\n");
  if (chunk.epd) showWork($("aside", view), chunk, elapsed);
}

/** Puts a file's name in place of the server's name for its part. A turn is two messages. */
function nameFile(text, turns) {
  const name = (part, message, index) => turns[message / 2]?.sent[index]?.file.name ?? part;
  return text.replace(/messages\[(\d+)\]\.content\[(\d+)\]/, name);
}

function submit() {
  const text = $("#question").value.trim() || (attachments.length ? $("#question").placeholder : "");
  if (!text) return;
  const sent = attachments;
  attachments = [];
  $("#question").value = "";
  ask(text, sent);
}

async function ask(text, sent) {
  const earlier = history; // New chat starts another
  const turn = { text, sent, transcripts: [], notes: [] };
  const view = $("#turn").content.firstElementChild.cloneNode(true);
  $(".media", view).append(...sent.map(({ figure }) => figure));
  $(".question", view).textContent = text;
  $(".answer", view).classList.add("waiting");
  $("#turns").append(view);
  notify("");
  scrollToEnd();
  running = new AbortController();
  $("#send").textContent = "Stop";
  const start = performance.now();
  try {
    for await (const chunk of chunksOf(await post([...earlier, turn], running.signal))) {
      follow(() => {
        showNews(view, turn, earlier, chunk);
        showChunk(view, chunk, performance.now() - start);
      });
    }
  } catch (error) {
    const reason = running.signal.aborted ? "" : nameFile(explain(error), [...earlier, turn]);
    const shown = reason ? $(".answer", view).textContent : $(".talk", view).querySelector(PROGRESS);
    if (!shown) return giveBack(view, turn, reason);
    $(".note", view).append(element("span", { className: reason ? "error" : "" }, reason || "Stopped."));
    if (reason) scrollToEnd();
  } finally {
    $(".answer", view).classList.remove("waiting");
    $("#send").textContent = "Send";
    running = null;
  }
  const reasoning_content = $(".reasoning", view).textContent || undefined;
  turn.reply = { role: "assistant", content: $(".answer", view).textContent, reasoning_content };
  earlier.push(turn);
}

/** A question that came to nothing goes back into the box, or waits in its place if the box is in use. */
function giveBack(view, { text, sent }, reason) {
  if (!view.isConnected) return;
  if ($("#question").value.trim()) {
    $(".note", view).append(element("span", { className: reason ? "error" : "" }, reason || "Stopped."));
    $(".again", view).hidden = false;
    $(".again", view).onclick = () => {
      if (running) return;
      view.remove();
      ask(text, sent);
    };
  } else {
    attachments.unshift(...sent);
    $("#attachments").prepend(...sent.map(({ figure }) => figure));
    $("#question").value = text;
    view.remove();
    notify(reason);
  }
  scrollToEnd();
}

// Events

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  running ? running.abort() : submit();
};
$("#send").onclick = (event) => {
  if (event.detail > 1) event.preventDefault(); // the second half of a double click would stop what the first began
};
$("#question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) submit();
};
$("#unlock").onsubmit = (event) => {
  event.preventDefault();
  connect();
};
$("#clear").onclick = () => {
  running?.abort();
  history.flatMap(({ sent }) => sent).forEach(discard);
  $("#turns").replaceChildren();
  history = [];
  notify("");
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
