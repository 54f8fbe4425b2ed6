// A bar above Locust's page: links to the run's pages, and the generator's warning.
const bar = document.createElement("div");
bar.id = "tidegauge";
bar.style.cssText =
  "display:flex;flex-wrap:wrap;gap:4px 20px;padding:8px 24px;background:#0f2b3d;color:#fff;font:14px system-ui";
document.body.prepend(bar);

function part(text, href, colour = "#8fd3ff") {
  const element = document.createElement(href ? "a" : "span");
  element.textContent = text;
  element.style.color = colour;
  if (href) Object.assign(element, { href, target: "_blank" });
  return element;
}

let shown = "";
async function refresh() {
  const answer = await fetch("tidegauge/state").catch(() => null);
  const text = answer?.ok ? await answer.text() : shown;
  if (text === shown) return;
  shown = text;
  const state = JSON.parse(text);
  const site = `${location.protocol}//${location.hostname}:${state.dashboard_port}`;
  const run = `${site}/runs/${state.run_id}`;
  const parts = [part("tidegauge", null, "#fff"), part("All runs", site)];
  if (state.run_id && state.running) parts.push(part("Live charts", run));
  if (state.run_id && !state.running) parts.push(part("Report", run), part("Post-mortem", `${run}/postmortem`));
  if (state.hint) parts.push(part(state.hint, null, "#fff"));
  if (state.warning) parts.push(part(state.warning, null, "#ffcf5c"));
  bar.replaceChildren(...parts);
}
refresh();
setInterval(refresh, 1000);

// Locust folds our fields away, but they are most of the form.
const opened = new WeakSet();
new MutationObserver(() => {
  for (const button of document.querySelectorAll("button[aria-expanded=false]")) {
    if (button.textContent === "Custom parameters" && !opened.has(button)) {
      opened.add(button);
      button.click();
    }
  }
}).observe(document.getElementById("root"), { childList: true, subtree: true });
