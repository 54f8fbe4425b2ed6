// A bar above Locust's page, with the run's state, its links and its alarms, and colour for the SLO tab.
import { replaceForms } from "./locust-form.js";

const bar = Object.assign(document.createElement("div"), { id: "tidegauge" });
const [line, alarms] = ["div", "div"].map((tag) => bar.appendChild(document.createElement(tag)));
alarms.setAttribute("role", "alert");
document.body.prepend(bar);
history.scrollRestoration = "manual";

function part(tag, text, more = {}) {
  return Object.assign(document.createElement(tag), { textContent: text, ...more });
}

// Only what has changed is replaced, so that a link is not taken from under the pointer.
function show(holder, parts) {
  parts.forEach((fresh, place) => {
    const old = holder.children[place];
    if (!old) holder.append(fresh);
    else if (!old.isEqualNode(fresh)) old.replaceWith(fresh);
  });
  while (holder.children.length > parts.length) holder.lastChild.remove();
}

function showState(state) {
  const site = `${location.protocol}//${location.hostname}:${state.dashboard_port}`;
  const link = (text, path) => part("a", text, { href: site + path, target: "_blank" });
  const run = `/runs/${state.run_id}`;
  const links = state.running ? [link("Live charts", run)] : [link("Report", run), link("Post-mortem", `${run}/postmortem`)];
  show(line, [
    part("strong", "tidegauge"),
    link("All runs", "/runs"),
    ...(state.run_id ? links : []),
    ...state.status.map(({ text, tone }) => part("span", text, { className: tone })),
    ...(state.hint ? [part("span", state.hint)] : []),
  ]);
  show(alarms, state.alarms.map(({ text, tone }) => part("p", text, { className: tone })));
}

async function refresh() {
  const answer = await fetch("tidegauge/state", { signal: AbortSignal.timeout(5000) }).catch(() => null);
  const state = answer?.ok && (await answer.json().catch(() => null));
  document.body.classList.toggle("stale", !state);
  if (!state) {
    const gone = "The tidegauge command is not answering, so these figures are old. See its terminal.";
    show(alarms, [part("p", gone, { className: "bad" })]);
  } else if (state.changes !== window.templateArgs.tidegauge.changes && !document.querySelector("form")) {
    location.reload(); // another tab or a script has started a run, or changed it
  } else {
    showState(state);
  }
  setTimeout(refresh, 1000);
}
refresh();

function adapt() {
  replaceForms();
  for (const cell of document.querySelectorAll("td")) {
    const verdict = /^(PASS|FAIL|UNKNOWN): /.exec(cell.textContent)?.[1] ?? (cell.textContent === "down" ? "FAIL" : "");
    if ((cell.dataset.verdict ?? "") !== verdict) cell.dataset.verdict = verdict;
  }
}
new MutationObserver(adapt).observe(document.body, { childList: true, characterData: true, subtree: true });
adapt();
