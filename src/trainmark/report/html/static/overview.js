// Every run, a row each, with what needs attention first.

const FIRST_ROWS = 100;
const MOST_OVERLAID = 8; // as many as there are colours

const figureCell = (figure) =>
  figure ? [figure.text, h("small", figure.margin || "no interval")] : "–";

const placeCell = (software, hardware) => [software, h("small", hardware)];

const remarks = (run) => [
  run.error && h("small.bad", run.error),
  run.gates
    .filter((gate) => gate.verdict !== "pass")
    .map((gate) => h(`small.${toneOf(gate.verdict)}`, `${gate.gate}: ${gate.reason}`)),
  run.doubts.map((doubt) => h("small.warn", prose(doubt))),
];

// Figures sort within their metric and unit, and a run without one comes last either way.
const COLUMNS = {
  status: { title: "Status", order: (run) => [run.urgency], cell: badges },
  work: {
    title: "Run",
    order: (run) => [run.work],
    cell: (run) => [link(run, run.work), h("small", run.labels.join("  ")), remarks(run)],
  },
  place: {
    title: "Where",
    order: (run) => [run.where],
    cell: (run) => placeCell(...run.where.split(/ on (.*)/)),
  },
  figure: {
    title: index.figure_heading,
    order: ({ figure }) => figure && [figure.name, figure.unit, figure.value],
    cell: (run) => figureCell(run.figure),
  },
  started: { title: "Started", order: (run) => [run.started], cell: when },
};

function sorted(some) {
  const { order } = COLUMNS[state.sort.column];
  const sign = state.sort.descending ? -1 : 1;
  const compare = (a, b) => {
    if (!a || !b) return !a - !b;
    const at = a.findIndex((part, place) => part !== b[place]);
    return at < 0 ? 0 : a[at] < b[at] ? -sign : sign;
  };
  return some.sort((a, b) => compare(order(a), order(b)) || b.place - a.place);
}

function headerCell([column, { title }]) {
  const isSorted = state.sort.column === column;
  const sort = isSorted ? (state.sort.descending ? "descending" : "ascending") : null;
  const onclick = () => {
    const largestFirst = column === "figure" || column === "started";
    state.sort = { column, descending: isSorted ? !state.sort.descending : largestFirst };
    render();
  };
  return h(`th.${column}`, { "aria-sort": sort }, h("button", { onclick }, title));
}

function totals(some) {
  const total = (label, test, tone) => {
    const number = some.filter(test).length;
    return tile(label, number.toLocaleString("en"), null, number ? tone : "");
  };
  const judged = some.some((run) => run.verdict);
  return h(
    "div.tiles.totals",
    total("Runs", () => true, ""),
    total("Not ok", (run) => run.status !== "ok", "bad"),
    judged && total("Passed their gates", (run) => run.verdict === "pass", ""),
    judged && total("Did not pass", (run) => run.verdict && run.verdict !== "pass", "bad"),
    total("In doubt", (run) => run.doubts.length, "warn"),
  );
}

function overview() {
  const some = sorted([...state.shown]);
  if (!some.length) return empty("No run matches these filters.");
  const overlay = h("button", { id: "overlay" });
  overlay.onclick = () => (location.hash = addressOf(...state.chosen));
  const update = () => {
    const { size } = state.chosen;
    overlay.disabled = size < 2 || size > MOST_OVERLAID;
    overlay.textContent = overlay.disabled
      ? `Tick 2 to ${MOST_OVERLAID} runs to overlay them`
      : `Overlay ${size} runs`;
  };
  update();
  const row = (run) => {
    const box = h("input", { type: "checkbox", "aria-label": `Overlay ${run.id}` });
    box.checked = state.chosen.has(run);
    box.onchange = () => {
      state.chosen[box.checked ? "add" : "delete"](run);
      update();
    };
    const cells = Object.entries(COLUMNS).map(([name, { cell }]) => h(`td.${name}`, cell(run)));
    return h("tr", { "data-run": run.id }, h("td.choice", box), cells);
  };
  const listed = state.everyRow ? some : some.slice(0, FIRST_ROWS);
  const showAll = () => {
    state.everyRow = true;
    render();
  };
  const head = h("thead", h("tr", h("th.choice"), Object.entries(COLUMNS).map(headerCell)));
  return [
    totals(some),
    h(
      "section.card",
      h("div.row", h("h3", `${listed.length} of ${count(runs.length, "run")}`), overlay),
      h("table", { id: "runs" }, head, h("tbody", listed.map(row))),
      listed.length < some.length && h("button", { onclick: showAll }, `Show all ${some.length}`),
    ),
  ];
}
