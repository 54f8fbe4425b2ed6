// Dragging over a chart zooms, and a live run's page keeps itself fresh. The server draws everything.
const width = document.querySelector("main").clientWidth - 32;
document.cookie = `width=${width}; path=/; SameSite=Strict`;
let drag = null;

function plotOf(figure) {
  const svg = figure.querySelector("svg");
  const box = svg.getBoundingClientRect();
  const scale = box.width / svg.viewBox.baseVal.width;
  return { left: box.left + figure.dataset.left * scale, right: box.right - figure.dataset.right * scale };
}

function edges(event) {
  const { left, right } = plotOf(drag.figure);
  return [drag.x, event.clientX].map((x) => Math.min(Math.max(x, left), right)).sort((a, b) => a - b);
}

document.addEventListener("pointerdown", (event) => {
  const figure = event.target.closest("#run figure[data-from]");
  if (!figure || event.button) return;
  drag = { figure, x: event.clientX, band: figure.appendChild(document.createElement("div")) };
  drag.band.className = "band";
});

document.addEventListener("pointermove", (event) => {
  if (!drag) return;
  const [from, to] = edges(event);
  drag.band.style.left = `${from - drag.figure.getBoundingClientRect().left}px`;
  drag.band.style.width = `${to - from}px`;
});

for (const ending of ["pointerup", "pointercancel"]) {
  document.addEventListener(ending, (event) => {
    if (!drag) return;
    const [from, to] = edges(event);
    const { left, right } = plotOf(drag.figure);
    const [start, end] = [Number(drag.figure.dataset.from), Number(drag.figure.dataset.to)];
    const time = (x) => (start + ((x - left) / (right - left)) * (end - start)).toFixed(3);
    drag.band.remove();
    drag = null;
    if (ending === "pointerup" && to - from > 6) location.search = `?from=${time(from)}&to=${time(to)}`;
  });
}

// Findings take longer than the rest, so they are fetched once the page is up and the run is over.
async function refresh() {
  const shown = document.getElementById("run");
  const live = shown.dataset.status === "running";
  const url = new URL(location);
  url.searchParams.set("width", width);
  if (!live) url.searchParams.set("findings", "1");
  const answer = await fetch(url).catch(() => null);
  const page = answer?.ok && new DOMParser().parseFromString(await answer.text(), "text/html");
  const state = document.getElementById("state");
  state.textContent = page ? `${live ? "Live. " : ""}Drag over a chart to zoom.` : "Cannot update just now; trying again.";
  if (page && !drag) shown.replaceWith(page.getElementById("run"));
  if (live || !page || drag) setTimeout(refresh, page ? 700 : 3000);
  else state.dataset.settled = "";
}
if (document.getElementById("run")) refresh();
