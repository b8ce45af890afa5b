// Runs inside the line at the top of the page, and asks the app for news every two seconds. Gradio provides `element`,
// `server` and `trigger`. Its own timers, and its drawing, stop while the browser's tab is hidden, which is just when the
// user needs telling that a run has ended.
let last = null;
let drawnFor = null;
let ending = "";

function tell({ headline, detail, notifies }) {
  ending = headline;
  if (!notifies || window.Notification?.permission !== "granted") return;
  // The tag makes several open pages show one notification between them.
  const notification = new Notification(headline, { body: detail, tag: "trickletune-run", icon: "./favicon.ico" });
  notification.onclick = () => window.focus();
}

async function poll() {
  const news = await server.news().catch(() => null);
  document.body.classList.toggle("disconnected", !news);
  if (!news) return;
  if (last && news.app !== last.app) return window.leaveFor(location.href); // it was restarted, and has forgotten this page
  if (news.progress) ending = "";
  if (last && news.ending && news.ending.time !== last.ending?.time) tell(news.ending);
  last = news;
  const project = element.querySelector("span[title]")?.title;
  document.title = [ending || news.progress, project, "Trickletune"].filter(Boolean).join(" · ");
  if (news.version !== drawnFor && !document.hidden && document.body.classList.contains("restored")) {
    drawnFor = news.version;
    trigger("tick");
  }
}

(async function keepPolling() {
  await poll();
  if (element.isConnected) setTimeout(keepPolling, 2000);
})();
for (const kind of ["pointerdown", "keydown"]) document.addEventListener(kind, () => (ending = ""), true);
