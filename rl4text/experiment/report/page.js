"use strict";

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

function draw(chart) {
  const layout = {
    margin: { l: 40, r: 10, t: 10, b: 26 },
    font: { family: getComputedStyle(chart).fontFamily, size: 12, color: muted },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    ...layouts[chart.dataset.layout](),
  };
  Plotly.react(chart, JSON.parse(chart.dataset.traces), layout, { displayModeBar: false, responsive: true });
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
let shown = PAGE;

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
