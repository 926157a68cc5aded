"use strict";

// The reader's place, which is kept in the history entry across a reload

const place = history.state;
for (const fold of document.querySelectorAll("details")) fold.open = place?.folds[fold.id] ?? fold.open;

// Charts

const muted = "#7b8494";
const axis = { gridcolor: "#7b849426", zeroline: false, automargin: true, ticklabelstandoff: 5 };

const layouts = {
  curve: () => ({
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { bgcolor: "#1f2937", bordercolor: "#1f2937", font: { color: "#f9fafb" }, namelength: -1 },
    xaxis: { ...axis, showgrid: false },
    yaxis: { ...axis, nticks: 6, hoverformat: ".4~g", exponentformat: "e" },
  }),
  share: () => ({
    ...layouts.curve(),
    // A little past both ends, or half of a line at 0% or 100% would be hidden.
    yaxis: { ...axis, range: [-0.04, 1.04], dtick: 0.25, tickformat: ".0%", hoverformat: ".1~%" },
  }),
  bars: () => ({
    barmode: "stack",
    uniformtext: { mode: "hide", minsize: 11 },
    legend: { orientation: "h", traceorder: "normal", x: 0, y: 1, yanchor: "bottom" },
    xaxis: { ...axis, ticksuffix: " s", tickformat: ",~r", hoverformat: ",.1f" },
    yaxis: { ...axis, type: "category", autorange: "reversed", showgrid: false },
    template: { data: { bar: [{ textposition: "inside", insidetextanchor: "middle", textangle: 0 }] } },
  }),
};

function chartName(chart) {
  return chart.previousElementSibling?.textContent ?? "time";
}

function draw(chart) {
  const layout = {
    margin: { l: 40, r: 10, t: 10, b: 26 },
    font: { family: getComputedStyle(chart).fontFamily, size: 12, color: muted },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    ...layouts[chart.dataset.layout](),
  };
  const traces = JSON.parse(chart.dataset.traces);
  const last = Math.max(...traces.flatMap((trace) => trace.x));
  if (chart.dataset.layout !== "bars" && last < 8) {
    // Plotly would mark halves of a step, and steps before the first.
    layout.xaxis = { ...layout.xaxis, dtick: 1, autorangeoptions: { minallowed: -0.2, include: 2 } };
  }
  for (const [name, range] of Object.entries(place?.zooms[chartName(chart)] ?? {})) {
    layout[name] = { ...layout[name], range, autorange: false };
  }
  Plotly.react(chart, traces, layout, { displayModeBar: false, responsive: true });
}

// A chart in a closed fold has no width yet, so it is drawn when the fold opens.
for (const chart of document.querySelectorAll(".chart")) {
  const fold = chart.closest("details:not([open])");
  if (fold) fold.addEventListener("toggle", () => draw(chart), { once: true });
  else draw(chart);
}

// Completions

const PAGE = 10;
const form = document.querySelector("#completions form");
const more = document.querySelector("#more");
let shown = place?.shown ?? PAGE;
for (const [name, value] of Object.entries(place?.choices ?? {})) form.elements[name].value = value;

function matches(article, query) {
  const parts = article.querySelectorAll(".text, .facts");
  return [...parts].some((part) => part.textContent.toLowerCase().includes(query));
}

function showList() {
  const { run, view, query, count } = form.elements;
  for (const list of document.querySelectorAll(".list")) {
    list.hidden = list.dataset.run !== run.value || list.dataset.view !== view.value;
  }
  const articles = [...document.querySelectorAll(".list:not([hidden]) article")];
  const found = articles.filter((article) => matches(article, query.value.trim().toLowerCase()));
  const visible = new Set(found.slice(0, shown));
  for (const article of articles) article.hidden = !visible.has(article);
  count.value = query.value ? `${found.length} of ${articles.length} match` : `${articles.length} in this list`;
  more.hidden = found.length <= shown;
}

form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", () => {
  shown = PAGE;
  showList();
});
more.addEventListener("click", () => {
  shown += 4 * PAGE;
  showList();
});
showList();

// Reloading, under `rl4text report --watch`

const QUIET_MILLISECONDS = 5000;

function zoomOf(chart) {
  const zoomed = ["xaxis", "yaxis"].filter((name) => chart.layout?.[name].autorange === false);
  return Object.fromEntries(zoomed.map((name) => [name, chart.layout[name].range]));
}

function presentPlace() {
  const each = (selector, entry) => Object.fromEntries([...document.querySelectorAll(selector)].map(entry));
  // The scroll is measured from a section, since a new chart or warning above it moves it down.
  const section = [...document.querySelectorAll("section")].findLast((one) => one.offsetTop <= scrollY + innerHeight / 2);
  return {
    section: scrollY ? section?.id : null,
    offset: scrollY - (section?.offsetTop ?? 0),
    folds: each("details", (fold) => [fold.id, fold.open]),
    zooms: each(".chart", (chart) => [chartName(chart), zoomOf(chart)]),
    choices: Object.fromEntries(new FormData(form)),
    isSearching: document.activeElement === form.elements.query,
    shown,
  };
}

if (place) {
  const section = document.getElementById(place.section);
  if (section) scrollTo(0, section.offsetTop + place.offset);
  if (place.isSearching) form.elements.query.focus({ preventScroll: true });
  history.replaceState(null, "");
  history.scrollRestoration = "auto";
}

if ("reloads" in document.documentElement.dataset) {
  let timer;
  const postpone = () => {
    clearTimeout(timer);
    timer = setTimeout(reload, QUIET_MILLISECONDS);
  };
  const reload = () => {
    if (document.hidden || String(getSelection())) return postpone();
    history.scrollRestoration = "manual";
    history.replaceState(presentPlace(), "");
    location.reload();
  };
  for (const kind of ["pointerdown", "pointermove", "keydown", "scroll"]) addEventListener(kind, postpone, true);
  postpone();
}
