// Makes Enter take an id or a path exactly as it was typed. Gradio's dropdown would take the first listed choice that
// contains the text, so that Qwen/Qwen2.5-7B would become Qwen/Qwen2.5-7B-Instruct. It keeps typed text when the box loses
// focus, so that is what Enter does here. Enter still picks from the list after the arrow keys, or for a word to search for.
(() => {
  let usedArrows = false;
  document.addEventListener(
    "keydown",
    (event) => {
      if (!event.target.matches?.(".typed-id input")) return;
      if (event.key !== "Enter") {
        usedArrows = event.key === "ArrowDown" || event.key === "ArrowUp";
        return;
      }
      if (!usedArrows && /[\\/]/.test(event.target.value)) {
        event.stopImmediatePropagation();
        event.target.blur();
      }
      usedArrows = false;
    },
    true,
  );
})();
