// Runs inside the Try tab's HTML component, which provides `element`, `props`, `trigger` and `watch`.
// The value is a list with the HTML of each turn, which the app has made safe. Only a turn that has changed is redrawn, so
// a reply that streams disturbs neither the scrolling, nor a selection, nor an open editor.
const AT_THE_END_PX = 60;

const log = element.firstElementChild;
Object.assign(log, { className: "chat-log", tabIndex: 0, role: "log", ariaLabel: "The chat" });
const drawn = new WeakMap();

function draw() {
  const parts = props.value || [];
  const wasAtTheEnd = log.scrollHeight - log.scrollTop - log.clientHeight < AT_THE_END_PX;
  const hasNewTurn = parts.length > log.children.length;
  while (log.children.length > parts.length) log.lastChild.remove();
  parts.forEach((html, index) => {
    const turn = log.children[index] ?? log.appendChild(Object.assign(document.createElement("div"), { className: "turn" }));
    // An editor stays for as long as its reply does. So what was typed is still there if the app refuses to keep it.
    const edited = turn.querySelector(".editor")?.dataset.key;
    if (drawn.get(turn) === html || (edited && html.includes(`data-reply="${edited}"`))) return;
    drawn.set(turn, html);
    turn.innerHTML = html;
  });
  if (wasAtTheEnd || hasNewTurn) log.scrollTop = log.scrollHeight;
}

function openEditor(reply) {
  reply.insertAdjacentHTML(
    "beforeend",
    `<div class="editor"><textarea aria-label="The reply that it should give"></textarea><div class="offer">
      <button type="button" data-action="keep">Keep as an example</button>
      <button type="button" data-action="cancel">Cancel</button></div></div>`,
  );
  const editor = reply.lastChild;
  editor.dataset.key = reply.dataset.reply;
  editor.firstChild.value = reply.dataset.text;
  editor.firstChild.focus();
  editor.scrollIntoView({ block: "nearest" });
}

log.addEventListener("click", (event) => {
  const button = event.target.closest("[data-action]");
  if (!button || event.detail > 1) return; // a double click counts once
  const { action, key } = button.dataset;
  const editor = button.closest(".editor");
  if (action === "edit") {
    openEditor(button.closest(".reply"));
  } else if (action === "cancel") {
    const reply = editor.parentElement;
    editor.remove();
    reply.querySelector("[data-action=edit]")?.focus();
    draw();
  } else if (action === "keep") {
    const text = editor.firstChild.value;
    trigger("click", { action, key: editor.dataset.key, text: text.toWellFormed?.() ?? text });
  } else {
    trigger("click", { action, key });
  }
});

watch("value", draw);
draw();
