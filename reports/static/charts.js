// Brings each figure's Vega-Lite spec to life: a legend that hides lines, one crosshair for all time charts, and zooming.
// Vega only draws. A "zoom" event on the document says what the reader chose, for a page that can fetch finer data.
const TOP_PX = 18;
const LEAST_DRAG_PX = 6;
const KEY_STEPS = 60;
const DAY_MS = 86_400_000;
const charts = new Map();
const hidden = new Set();
let zoom = null;
let pointer = null; // { chart, x, anchor, isByKeys }, on that chart's own x scale

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const stamp = (ms) => new Date(ms).toISOString();
const number = (value) => value.toLocaleString("en", Math.abs(value) < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

class Chart {
  constructor(figure) {
    this.figure = figure;
    this.isOverTime = "stepS" in figure.dataset;
    this.plot = figure.querySelector(".plot");
    this.legend = element("div", { className: "legend" });
    this.canvas = element("div");
    [this.band, this.hair, this.moment] = ["band", "hair", "moment"].map((className) => element("div", { className, hidden: true }));
    this.link = element("a", { hidden: true });
    this.drawing = Promise.resolve();
    this.listen();
    new ResizeObserver(() => this.draw()).observe(this.plot);
  }

  // Draws wait for each other, and one is skipped if nothing that it would show has changed.
  draw() {
    this.drawing = this.drawing.finally(async () => {
      const state = JSON.stringify([this.figure.dataset.spec, this.plot.clientWidth, zoom, [...hidden]]);
      if (state === this.state || !this.plot.clientWidth) return;
      this.state = state;
      await this.render(JSON.parse(this.figure.dataset.spec));
      this.read();
    });
    return this.drawing;
  }

  async render(spec) {
    const layers = [spec, ...(spec.layer ?? [])].filter((layer) => layer.data);
    const { encoding, data } = layers.at(-1);
    Object.assign(this, { encoding, rows: data.values, notes: layers.flatMap((layer) => layer.data.values.filter((row) => row.note)) });
    this.showLegend();
    if (this.isOverTime) {
      const own = spec.params[0].value;
      this.span = zoom && zoom[0] < own[1] && own[0] < zoom[1] ? zoom : own;
      spec.params[0].value = [0, 1];
    }
    const tables = layers.map((layer) => layer.data.values.filter((_, place, rows) => this.isShown(rows, place)));
    layers.forEach((layer, place) => (layer.data = { name: `rows${place}` }));
    Object.assign(spec, { width: this.plot.clientWidth, height: spec.height - spec.padding.top + TOP_PX });
    spec.padding.top = TOP_PX;
    for (const layer of layers) if (layer.encoding?.color) layer.encoding.color.legend = null;
    // A live refresh mostly brings new rows only, which is far cheaper than a new spec.
    const shape = JSON.stringify(spec);
    if (shape !== this.shape) {
      if (!window.vegaEmbed) await import("/vega.js");
      const canvas = element("div");
      const options = { ast: true, renderer: "svg", actions: false, tooltip: false, hover: false, logLevel: 1 };
      const { view } = await window.vegaEmbed(canvas, spec, options);
      this.view?.finalize();
      Object.assign(this, { view, shape, canvas, padding: spec.padding });
    }
    tables.forEach((rows, place) => this.view.data(`rows${place}`, structuredClone(rows)));
    if (this.isOverTime) this.view.signal("span", this.span);
    await this.view.runAsync();
    if (!this.canvas.isConnected) this.mount();
  }

  mount() {
    this.plot.replaceChildren(this.canvas, this.band, this.hair, this.moment, this.link);
    this.plot.classList.add("drawn");
    if (this.legend.isConnected || !this.encoding) return;
    this.plot.before(this.legend);
    Object.assign(this.plot, { tabIndex: 0, role: "application", ariaLabel: `${this.figure.querySelector("figcaption").textContent}. The arrow keys read values.` });
  }

  // A line's neighbours outside the span stay, so that it runs to the edges.
  isShown(rows, place) {
    const row = rows[place];
    if (this.names.includes(row.name) && hidden.has(row.name)) return false;
    if (!this.isOverTime || !row.name) return true;
    const beside = (step) => (!row.x2 && rows[place + step]?.name === row.name ? rows[place + step].x : row.x);
    return (row.x2 ?? beside(1)) >= this.span[0] && beside(-1) <= this.span[1];
  }

  showLegend() {
    const { domain = [], range } = this.encoding?.color.scale ?? {};
    const dashes = this.encoding?.strokeDash?.scale.range;
    const shape = JSON.stringify([domain, range, dashes]);
    this.names = domain;
    if (shape !== this.legendShape) {
      this.legendShape = shape;
      this.legend.replaceChildren(...domain.map((name, place) => {
        if (!name) return element("span", { className: "unnamed" }, element("b"));
        const swatch = element("i");
        Object.assign(swatch.style, { borderColor: range[place], borderTopStyle: dashes?.[place][1] ? "dotted" : "solid" });
        const onclick = () => {
          if (!hidden.delete(name)) hidden.add(name);
          drawCharts();
        };
        return element("button", { type: "button", onclick }, swatch, name, " ", element("b"));
      }));
    }
    this.legend.querySelectorAll("button").forEach((button, place) => (button.ariaPressed = !hidden.has(domain[place])));
  }

  toPx(x) {
    return this.padding.left + this.view.scale("x")(x);
  }

  get stops() {
    return [...new Set([...this.rows, ...this.notes].map((row) => row.x))].sort((a, b) => a - b);
  }

  xAt(event) {
    const px = event.clientX - this.plot.getBoundingClientRect().left;
    if (this.isOverTime) return clamp(Math.round(this.view.scale("x").invert(px - this.padding.left)), ...this.span);
    return this.stops.reduce((best, x) => (Math.abs(this.toPx(x) - px) < Math.abs(this.toPx(best) - px) ? x : best));
  }

  valueAt(name, x) {
    const own = this.rows.filter((row) => row.name === name);
    if (this.figure.dataset.kind === "HeatMap") {
      const cells = own.filter((cell) => cell.x <= x && x < cell.x2);
      const requests = cells.reduce((sum, cell) => sum + cell.requests, 0);
      return requests ? `${number(requests)}, from ${number(cells[0].y)} to ${number(cells.at(-1).y2)} ms` : "none";
    }
    if (this.figure.dataset.kind === "States") return own.filter((bar) => bar.x <= x && x < bar.x2).map((bar) => bar.row).join(", ");
    const value = own.findLast((row) => (this.isOverTime ? row.x <= x : row.x === x))?.y;
    const unit = this.encoding.y.title;
    if (value == null) return "no data";
    const showsUnit = unit !== "count" && (this.names.length === 1 || unit === "ms");
    return showsUnit ? `${number(value)} ${unit}` : number(value);
  }

  label(x) {
    if (this.isOverTime) return stamp(x).replace("T", " ").replace("Z", " UTC");
    if (this.figure.dataset.kind !== "OverNights") return `${number(x)} ${this.encoding.x.title}`;
    return [stamp(x).slice(0, 16).replace("T", " "), ...this.notes.filter((row) => row.x === x).map((row) => row.note)].join(", ");
  }

  // Shows the crosshair, the values under it, and any span that is being chosen.
  read() {
    if (!this.view || !this.encoding) return;
    const isShared = this.isOverTime && pointer?.chart.isOverTime && this.span[0] <= pointer.x && pointer.x <= this.span[1];
    const isRead = isShared || (!this.isOverTime && pointer?.chart === this);
    this.hair.hidden = this.moment.hidden = !isRead;
    this.band.hidden = !isShared || pointer.anchor === undefined;
    this.legend.querySelectorAll("b").forEach((value, place) => (value.textContent = isRead ? this.valueAt(this.names[place], pointer.x) : ""));
    if (!isRead) return;
    const px = this.toPx(pointer.x);
    this.hair.style.left = `${px}px`;
    this.moment.textContent = this.label(pointer.x);
    const width = this.moment.offsetWidth;
    this.moment.style.left = `${clamp(px - width / 2, 0, this.plot.clientWidth - width)}px`;
    if (this.band.hidden) return;
    const anchorPx = this.toPx(clamp(pointer.anchor, ...this.span));
    Object.assign(this.band.style, { left: `${Math.min(px, anchorPx)}px`, width: `${Math.abs(px - anchorPx)}px` });
  }

  zoomToChoice() {
    const { x, anchor } = pointer;
    point({ chart: this, x });
    if (anchor !== undefined && Math.abs(this.toPx(x) - this.toPx(anchor)) > LEAST_DRAG_PX) {
      choose([Math.min(x, anchor), Math.max(x, anchor)]);
    } else if (this.isOverTime) {
      this.offerExplanation(x);
    }
  }

  // A page that can explain a request says where. The link is for the stretch of time that the point stands for.
  offerExplanation(x) {
    const base = document.querySelector("main").dataset.explain;
    if (!base) return;
    const [firstMs, stepMs] = [JSON.parse(this.figure.dataset.spec).params[0].value[0], this.figure.dataset.stepS * 1000];
    const fromMs = x - ((x - firstMs) % stepMs);
    for (const chart of charts.values()) chart.link.hidden = chart !== this;
    this.link.href = base + new URLSearchParams({ from: stamp(fromMs), to: stamp(fromMs + stepMs) });
    this.link.textContent = `Explain the slowest request at ${stamp(fromMs).slice(11, 19)}`;
  }

  onKey(event) {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const own = pointer?.chart === this ? pointer : null;
    const pointAt = (x, anchor) => point({ chart: this, x, anchor, isByKeys: true });
    if (direction && this.isOverTime) {
      const [from, to] = this.span;
      const start = clamp(own?.x ?? (direction > 0 ? from : to), from, to);
      const x = clamp(Math.round(start + (direction * (to - from)) / KEY_STEPS), from, to);
      pointAt(x, event.shiftKey ? (own?.anchor ?? start) : undefined);
    } else if (direction) {
      pointAt(this.stops[clamp(this.stops.indexOf(own?.x) + direction, 0, this.stops.length - 1)]);
    } else if (event.key === "Enter" && own) {
      this.zoomToChoice();
    } else if (event.key === "Escape" && this.isOverTime) {
      if (own?.anchor === undefined) choose(null);
      else pointAt(own.x);
    } else {
      return;
    }
    event.preventDefault();
  }

  listen() {
    const isForPlot = (event) => this.view && this.encoding && this.stops.length && event.target !== this.link;
    const on = (type, handle) => this.plot.addEventListener(type, (event) => isForPlot(event) && handle(event));
    on("pointerdown", (event) => {
      if (event.button) return;
      this.plot.setPointerCapture(event.pointerId);
      point({ chart: this, x: this.xAt(event), anchor: this.isOverTime ? this.xAt(event) : undefined });
    });
    on("pointermove", (event) => point({ chart: this, x: this.xAt(event), anchor: event.buttons ? pointer?.anchor : undefined }));
    on("pointerup", () => pointer?.chart === this && this.zoomToChoice());
    on("pointercancel", () => point(null));
    // A finger's crosshair stays. So does the keys', since a live page can slide from under a mouse that lies still.
    on("pointerleave", (event) => event.pointerType === "mouse" && !pointer?.isByKeys && point(null));
    on("blur", () => pointer?.chart === this && point(null));
    on("keydown", (event) => this.onKey(event));
  }
}

function point(to) {
  pointer = to;
  for (const chart of charts.values()) chart.read();
}

// Draws new figures and changed ones. `span` is the zoom in milliseconds, or null for each chart's own.
export function drawCharts(span = zoom) {
  zoom = span;
  for (const [figure, chart] of charts) {
    if (!figure.isConnected && charts.delete(figure)) chart.view?.finalize();
  }
  for (const figure of document.querySelectorAll("figure[data-spec]")) {
    if (!charts.has(figure)) charts.set(figure, new Chart(figure));
  }
  return Promise.all([...charts.values()].map((chart) => chart.draw()));
}

// `typed` has the two times as the reader gave them. A page that takes over the zoom cancels the event.
function choose(span, typed = span ? span.map(stamp) : ["", ""]) {
  const form = document.querySelector("form.span");
  if (form) [form.from.value, form.to.value, form.querySelector("output").value] = [...typed, ""];
  const isOurs = document.dispatchEvent(new CustomEvent("zoom", { detail: typed, cancelable: true }));
  if (!span || span[0] < span[1]) drawCharts(span);
  else if (isOurs) form.querySelector("output").value = "Write both times like 2026-12-25T04:00:00Z, the earlier one first.";
}

function wholeSpan() {
  const spans = [...charts.values()].filter((chart) => chart.span).map((chart) => JSON.parse(chart.figure.dataset.spec).params[0].value);
  return [Math.min(...spans.map(([from]) => from)), Math.max(...spans.map(([, to]) => to))];
}

// A time as the page writes it, with no year and perhaps no day. It must be one moment of the charts' span.
function onlyDayWith(day, clock) {
  const [from, to] = wholeSpan();
  const times = [];
  for (let ms = from; ms < to + DAY_MS; ms += DAY_MS) {
    if (!day || new Date(ms).toUTCString().includes(day.split(" ").reverse().join(" "))) times.push(Date.parse(`${stamp(ms).slice(0, 10)}T${clock}Z`));
  }
  const within = times.filter((ms) => from <= ms && ms <= to);
  const distance = (ms) => Math.max(from - ms, ms - to);
  return within.length > 1 ? NaN : times.sort((a, b) => distance(a) - distance(b))[0];
}

function typedMs(text, side) {
  if (!text) return wholeSpan()[side];
  const clock = /^(?:([A-Z][a-z]{2} \d\d) )?(\d\d:\d\d[\d:.]*)$/.exec((text = text.replace(/ ?UTC$/, "")));
  if (clock) return onlyDayWith(clock[1], clock[2]);
  if (!/^\d{4}-\d\d-\d\d[T ]\d\d:/.test(text)) return NaN;
  const hasZone = /(Z|[+-]\d\d:\d\d)$/.test(text);
  return Date.parse(hasZone ? text : `${text}Z`);
}

document.addEventListener("submit", (event) => {
  if (!event.target.matches("form.span")) return;
  event.preventDefault();
  const typed = [event.target.from.value.trim(), event.target.to.value.trim()];
  choose(typed.map(typedMs), typed);
});

document.addEventListener("click", (event) => {
  if (event.target.matches("form.span [name=whole]")) choose(null);
  const link = event.target.closest("a[data-span]");
  if (link?.pathname !== location.pathname || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  const edges = new URLSearchParams((link.hash || link.search).slice(1));
  choose(["from", "to"].map((name) => Math.round(edges.get(name) * 1000)));
  document.querySelector("form.span")?.scrollIntoView({ block: "center" });
});

document.querySelector("form.span")?.removeAttribute("hidden");
drawCharts();
