// Keeps a page fresh without disturbing its reader, fetches the span that they zoom to, and shows live runs' alarms.
import { drawCharts } from "/charts.js";

const GIVE_UP_MS = 60_000;
const ALARMS_EVERY_MS = 1000;
const RETRY_MS = 3000;
const [main, state, alarms] = ["main", "#state", "#alarms"].map((selector) => document.querySelector(selector));
let timer = null;
let latest = 0;
let trouble = "";

const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

// Changes only what differs, so that focus, scroll, ticks, typed text and drawn charts all stay.
function morph(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    // A figure that the reader has selected waits, so that it can be copied.
    const isHeld = !getSelection().isCollapsed && getSelection().containsNode(old, true) && old.parentElement.closest("td");
    if (old.data !== fresh.data && !isHeld) old.data = fresh.data;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || old.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
    else old.removeAttribute(name);
  }
  if (old.matches("figure")) return morph(old.querySelector("figcaption"), fresh.querySelector("figcaption"));
  if (old.matches("output")) return;
  const unused = [...old.childNodes];
  const pairs = [...fresh.childNodes].map((child) => {
    const place = unused.findIndex((other) => keyOf(other) === keyOf(child));
    return [child, place < 0 ? null : unused.splice(place, 1)[0]];
  });
  unused.forEach((child) => child.remove());
  pairs.filter(([, kept]) => kept).forEach(([child, kept]) => morph(kept, child));
  // Only what is out of order is moved, since a move takes the focus away.
  let next = null;
  for (const [child, kept] of pairs.reverse()) {
    const node = kept ?? child;
    const isInOrder = kept && (!next || kept.compareDocumentPosition(next) & Node.DOCUMENT_POSITION_FOLLOWING);
    if (!isInOrder) old.insertBefore(node, next);
    next = node;
  }
}

function withoutBlanks(root) {
  for (const holder of [root, ...root.querySelectorAll("div, section, dl, table, tbody, tr, form, header")]) {
    [...holder.childNodes].filter((node) => node.nodeType === Node.TEXT_NODE && !node.data.trim()).forEach((node) => node.remove());
  }
  return root;
}

function schedule() {
  const { refreshS, pending } = main.dataset;
  state.textContent = pending !== undefined ? "Looking closer…" : refreshS ? "Live" : "";
  state.toggleAttribute("data-settled", pending === undefined);
  if (pending !== undefined) timer = setTimeout(refresh, 0, location.search, true);
  else if (refreshS) timer = setTimeout(() => refresh(location.search), refreshS * 1000);
}

// `isZoom` says that the reader has asked for this span, and that the address should keep it.
async function refresh(search, withFindings = false, isZoom = false) {
  clearTimeout(timer);
  if (document.hidden) await new Promise((wake) => document.addEventListener("visibilitychange", wake, { once: true }));
  const [turn, query] = [++latest, new URLSearchParams(search)];
  if (withFindings) query.set("findings", "1");
  const answer = await fetch(`${location.pathname}?${query}`, { signal: AbortSignal.timeout(GIVE_UP_MS) }).catch(() => null);
  const text = await answer?.text().catch(() => null);
  if (turn !== latest) return;
  const fresh = text && new DOMParser().parseFromString(text, "text/html").querySelector("main");
  const why = fresh?.querySelector("p.warn")?.textContent ?? "The dashboard is not answering.";
  if (isZoom && answer?.status === 404) {
    main.querySelector("form.span output").value = why;
    drawCharts(null);
    return schedule();
  }
  if (!answer?.ok || !fresh) {
    trouble = `This page cannot be updated, so its figures are old. ${why}`;
    main.classList.add("stale");
    timer = setTimeout(refresh, RETRY_MS, search, withFindings, isZoom);
    return;
  }
  trouble = "";
  const hasMoved = isZoom || fresh.dataset.selection !== main.dataset.selection;
  morph(main, withoutBlanks(fresh));
  if (isZoom && location.search !== main.dataset.selection) history.pushState(null, "", location.pathname + main.dataset.selection);
  if (hasMoved) main.querySelector("form.span")?.reset();
  await drawCharts(null).finally(() => turn === latest && schedule());
}

async function showAlarms() {
  const answer = await fetch("/alarms", { signal: AbortSignal.timeout(5000) }).catch(() => null);
  const found = (answer?.ok && (await answer.json().catch(() => null))) || null;
  const why = trouble || (!found && main.dataset.refreshS ? "The dashboard is not answering, so these figures may be old." : "");
  const fresh = alarms.cloneNode();
  for (const { run, href, text, tone } of [...(why ? [{ text: why, tone: "bad" }] : []), ...(found ?? [])]) {
    const line = fresh.appendChild(Object.assign(document.createElement("p"), { className: tone }));
    if (run) line.append(Object.assign(document.createElement("a"), { href, textContent: run }), ": ");
    line.append(text);
  }
  morph(alarms, fresh);
  setTimeout(showAlarms, ALARMS_EVERY_MS);
}

if (main.dataset.selection !== undefined) {
  document.addEventListener("zoom", (event) => {
    event.preventDefault();
    state.removeAttribute("data-settled");
    const query = new URLSearchParams(location.search);
    ["from", "to"].forEach((name, side) => query.set(name, event.detail[side]));
    refresh(query, false, true);
  });
  window.addEventListener("popstate", () => refresh(location.search));
}
withoutBlanks(main);
schedule();
showAlarms();
