// What Python wrote into the page, and what the reader has chosen.

const index = JSON.parse(document.getElementById("index").textContent);
const runs = index.runs.map((run, place) => ({ ...run, place }));
const runsById = new Map(runs.map((run) => [run.id, run]));

const state = {
  shown: new Set(runs), // by the filters
  chosen: new Set(), // to be overlaid
  sort: { column: "status", descending: false },
  everyRow: false,
  across: "setups",
  axis: "time",
};

const bundles = new Map();

/** A run's Result and curves. They are packed, several runs to a bundle, until asked for. */
async function detailsOf(run) {
  const number = Math.floor(run.place / index.bundle_size);
  if (!bundles.has(number)) {
    const packed = atob(document.querySelectorAll("script.bundle")[number].textContent);
    const bytes = Uint8Array.from(packed, (letter) => letter.charCodeAt(0));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    bundles.set(number, new Response(stream).json());
  }
  const { about, timelines } = (await bundles.get(number))[run.place % index.bundle_size];
  return { ...about, timelines };
}

const addressOf = (...some) =>
  `#${some.length > 1 ? "overlay" : "run"}/${some.map((run) => encodeURIComponent(run.id)).join("/")}`;

const link = (run, text) => h("a", { href: addressOf(run) }, text);

const TONES = { ok: "good", pass: "good", inconclusive: "warn" };
const toneOf = (word) => TONES[word] ?? "bad";

const badges = (run) => [
  h(`span.badge.${toneOf(run.status)}`, words(run.status)),
  run.verdict && h(`span.badge.${toneOf(run.verdict)}`, `gate: ${run.verdict}`),
  run.doubts.length > 0 && h("span.badge.warn", count(run.doubts.length, "doubt")),
];

/** Nested facts as [["machine.gpu.name", "H100"], …]. */
function flatten(value, path = "") {
  if (value === null) return [[path, "–"]];
  if (typeof value !== "object") return [[path, String(value)]];
  const entries = Object.entries(value);
  if (!entries.length) return [[path, "–"]];
  if (Array.isArray(value) && value.every((item) => typeof item !== "object")) {
    return [[path, value.join(", ")]];
  }
  return entries.flatMap(([name, item]) => flatten(item, path ? `${path}.${name}` : name));
}
