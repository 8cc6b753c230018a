// The filters, which narrow every view of several runs.

const FACETS = {
  status: "Any status",
  verdict: "Any gate verdict",
  benchmark: "Any benchmark",
  model: "Any model",
  framework: "Any framework",
  machine: "Any machine",
};

const searchable = (run) =>
  [run.id, run.work, run.where, run.host, run.status, run.error, run.framework, ...run.labels]
    .join(" ")
    .toLowerCase();

function setUpFilters(form, changed) {
  const search = h("input", {
    type: "search",
    placeholder: "Search runs and labels",
    "aria-label": "Search",
  });
  const selects = Object.entries(FACETS).flatMap(([name, any]) => {
    const values = distinct(runs.map((run) => run[name]));
    const options = values
      .filter(Boolean)
      .sort()
      .map((value) => h("option", { value }, value));
    const select = h(
      "select",
      { name, "aria-label": name },
      h("option", { value: "" }, any),
      options,
    );
    return values.length > 1 ? [select] : [];
  });
  fill(form, search, selects);
  form.onsubmit = (event) => event.preventDefault();
  form.oninput = () => {
    const terms = search.value.toLowerCase().split(/\s+/);
    const passes = (run) =>
      selects.every(({ name, value }) => !value || run[name] === value) &&
      terms.every((term) => searchable(run).includes(term));
    state.shown = new Set(runs.filter(passes));
    changed();
  };
}
