// One run: its figures, why it is as fast as it is, its timeline, and all that is recorded of it.

const SECTIONS = {
  labels: "Labels",
  spec: "Options as used",
  requested: "Options as asked for",
  machine: "Machine",
  software: "Software",
  settings: "What trainmark set",
  model: "Model",
  data: "Data",
  source: "Source",
  repeats: "Processes",
  ranks: "Ranks",
  evaluations: "Evaluations",
  phases: "Phases (s)",
  monitors: "Monitors",
};
const SHOWN_ELSEWHERE = ["metrics", "diagnosis", "notes"];
const TILES = {
  throughput_per_device: "Per device",
  step_time_median: "Median step",
  time_to_first_step: "First step after",
  top_1_accuracy: "Top-1 accuracy",
  perplexity: "Perplexity",
  peak_memory: "Peak memory",
  gpu_peak_memory: "Peak GPU memory",
};

function headline(run, metrics, coverage) {
  if (run.status !== "ok") {
    const status = h("strong", `Not a valid result (${words(run.status)}). `);
    return h("p.notice.bad", status, run.error);
  }
  const known = metrics.filter(([name, value]) => Object.hasOwn(TILES, name) && value !== "-");
  const { figure } = run;
  const title = figure?.name === "throughput" ? "Throughput" : "Result";
  const tiles = h(
    "div.tiles",
    figure &&
      tile(title, `${figure.text} ${figure.margin}`, figure.interval || "no interval", "headline"),
    known.map(([name, value]) => tile(TILES[name], value)),
  );
  return [tiles, coverage && h("small", coverage)];
}

function commitText({ commit, branch, dirty }) {
  const parts = [branch && `on ${branch}`, dirty && "with uncommitted changes"];
  return commit && [`commit ${String(commit).slice(0, 12)}`, ...parts.filter(Boolean)].join(" ");
}

const findings = (run, { advice }) => [
  run.gates.map(({ gate, verdict, reason }) =>
    h(`p.notice.${toneOf(verdict)}`, h("strong", `Gate: ${verdict}. `), `${gate}: ${reason}`),
  ),
  run.doubts.length > 0 &&
    h("div.notice.warn", h("strong", "Reasons for doubt"), bullets(run.doubts)),
  advice && h("p.notice", h("strong", "Most worth changing: "), prose(advice)),
];

function breakdown({ time }) {
  const all = Object.entries(time ?? {}).map(([name, share], number) => ({ name, share, number }));
  if (!all.length) return null;
  const parts = all
    .filter(({ share }) => share)
    .map(({ name, share, number }) => ({ name: words(name), share, colour: colourOf(number) }));
  const unknown = all.filter(({ share }) => share === null).map(({ name }) => words(name));
  if (unknown.length) {
    const name = unknown.join(" + ") + (unknown.length > 1 ? " (not measured separately)" : "");
    const share = parts.reduce((rest, part) => rest - part.share, 1);
    parts.push({ name, share, colour: styleOf("--muted") });
  }
  parts.sort((a, b) => b.share - a.share);
  const segment = ({ name, share, colour }) =>
    h("div", { title: name, style: `width: ${percent(share)}; background: ${colour}` });
  const rows = parts.map(({ name, share, colour }) => [[swatch(colour), name], percent(share)]);
  return card(
    "Where the time went",
    null,
    h("div.shares", parts.map(segment)),
    table(null, rows, [1]),
  );
}

function commandCard(command) {
  const code = h("code", { id: "command" }, command);
  const copy = h("button", "Copy");
  copy.onclick = () => {
    getSelection().selectAllChildren(code);
    if (document.execCommand("copy")) copy.textContent = "Copied"; // which needs no https
  };
  return card("To run it again", null, h("div.row", code, copy));
}

function metricsCard(run, metrics, peak) {
  const cell = (value, interval) => [value, interval && h("small", interval)];
  const rows = metrics.map(([name, value, interval]) => [words(name), cell(value, interval)]);
  const made = table(null, rows, [1]);
  made.classList.toggle("void", run.status !== "ok");
  const shares = peak && h("small", `Shares of a measured peak are of ${peak}.`);
  const subtitle = run.status !== "ok" && "Struck out, because the run is not ok.";
  return card("Metrics", subtitle, made, shares);
}

function metadata(result) {
  const isOther = ([name]) => !(name in SECTIONS) && !SHOWN_ELSEWHERE.includes(name);
  const sections = Object.entries(SECTIONS).map(([name, title]) => [title, result[name]]);
  const section = ([title, facts]) =>
    Object.keys(facts).length > 0 &&
    h("details.pairs", h("summary", title), table(null, flatten(facts)));
  const own = ["Run", Object.fromEntries(Object.entries(result).filter(isOther))];
  return card("Everything recorded", null, [own, ...sections].map(section));
}

async function runPage(run) {
  const { result, metrics, coverage, peak, explained, command, timelines } = await detailsOf(run);
  const identity = [when(run), run.id, commitText(result.source), ...run.labels];
  const found = [...run.doubts, result.diagnosis.advice];
  const notes = result.notes.filter((note) => !found.includes(note));
  return [
    h("div", h("h2", run.work), h("p", run.where), h("small", identity.filter(Boolean).join(" · "))),
    headline(run, metrics, coverage),
    findings(run, result.diagnosis),
    h(
      "div.columns",
      h(
        "div.stack",
        timelines.length ? timelines.map(timelineCard) : empty("There are no curves for this run."),
        explained.map((each) =>
          card(each.title, null, table(each.headers, each.rows, each.figures)),
        ),
        command && commandCard(command),
        metadata(result),
      ),
      h(
        "div.stack",
        breakdown(result.diagnosis),
        notes.length > 0 && card("Notes", null, bullets(notes)),
        metrics.length > 0 && metricsCard(run, metrics, peak),
      ),
    ),
  ];
}
