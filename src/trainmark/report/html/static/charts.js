// Plotly in the page's colours. A chart is drawn when it scrolls into view.

const styleOf = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

function colourOf(number) {
  const colours = styleOf("--series").split(" ");
  return colours[number % colours.length];
}

/** Plotly reads some HTML in its labels. */
const plain = (text) =>
  text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "x", "triangle-down", "star"];
const DASHES = ["solid", "dot", "dash", "dashdot"];

const axis = (title, more = {}) => ({
  title: { text: plain(title), standoff: 8, font: { size: 12 } },
  gridcolor: styleOf("--line"),
  linecolor: styleOf("--line"),
  zeroline: false,
  automargin: true,
  exponentformat: "none",
  separatethousands: true,
  ...more,
});

const RULED = { showgrid: false, showline: true, ticks: "outside" };

const pending = new WeakMap();
const watcher = new IntersectionObserver(
  (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      watcher.unobserve(target);
      setTimeout(() => target.isConnected && draw(target)); // so that each shows when it is done
    }
  },
  { rootMargin: "300px" },
);

/** `describe(width)` gives {traces, layout}. A point's `customdata` is the run that it opens. */
function chart(height, describe) {
  const element = h("div.chart", { style: `min-height: ${height}px` });
  pending.set(element, { height, describe });
  watcher.observe(element);
  return element;
}

async function draw(element) {
  if (!window.Plotly) document.head.append(h("script", document.getElementById("plotly").text));
  const { height, describe } = pending.get(element);
  const { traces, layout } = describe(element.clientWidth);
  const common = {
    height,
    margin: { l: 8, r: 12, t: 8, b: 8 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: getComputedStyle(element).fontFamily, size: 11, color: styleOf("--muted") },
    hoverlabel: { bgcolor: styleOf("--card"), font: { color: styleOf("--text") }, align: "left" },
    showlegend: false,
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger scrolls
  };
  await Plotly.newPlot(element, traces, { ...common, ...layout }, { displayModeBar: false });
  element.on("plotly_click", ({ points: [{ customdata }] }) => {
    if (customdata !== undefined) location.hash = addressOf(runs[customdata]);
  });
  element.dataset.drawn = "";
}

function discardCharts() {
  watcher.disconnect();
  document.querySelectorAll(".chart[data-drawn]").forEach((element) => Plotly.purge(element));
}

// Plotly would draw null as an interval of no width.
const errorBars = (points, colour) => ({
  type: "data",
  array: points.map(({ value, high }) => (high === null ? NaN : high - value)),
  arrayminus: points.map(({ value, low }) => (low === null ? NaN : value - low)),
  color: colour,
  thickness: 1.2,
  width: 3,
});

/** What makes a trace of runs' figures explain itself and open its runs. */
const aboutRuns = (points) => ({
  customdata: points.map((point) => point.run),
  hoverinfo: "text",
  hovertext: points.map(({ run, text, interval }) =>
    [text, interval || "no interval", when(runs[run]), ...runs[run].doubts.map(shorten)]
      .map(plain)
      .join("<br>"),
  ),
});

const shorten = (text) => (text.length > 70 ? `${text.slice(0, 69)}…` : text);

function pointsTrace(points, number, mode) {
  const colour = colourOf(number);
  const symbol = SYMBOLS[number % SYMBOLS.length];
  return {
    x: points.map((point) => point.x),
    y: points.map((point) => point.value),
    mode,
    cliponaxis: false,
    line: { color: colour, width: 2, dash: DASHES[number % DASHES.length] },
    marker: {
      color: colour,
      size: points.length > 60 ? 5 : 8,
      symbol: points.map(({ run }) => (runs[run].doubts.length ? `${symbol}-open` : symbol)),
    },
    error_y: errorBars(points, colour),
    ...aboutRuns(points),
  };
}
