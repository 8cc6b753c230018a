// Several runs' curves in the same panels, and what differs between the runs.

const COMPARED = ["spec", "machine", "software", "settings", "model", "data", "source", "labels"];

const letter = (number) => String.fromCharCode(65 + number);

function overlaidCurves(run, { timelines }, number) {
  return timelines.slice(0, 1).flatMap(({ curves }) => {
    const stepped = curves.filter((curve) => curve.step);
    const origin = Math.min(...(stepped.length ? stepped : curves).map((curve) => curve.time[0]));
    return (state.axis === "step" ? stepped : curves).map((curve) => {
      const names = distinct(
        curves.filter(({ panel }) => panel === curve.panel).map(({ name }) => name),
      );
      return {
        ...curve,
        x: state.axis === "step" ? curve.step : curve.time.map((time) => time - origin),
        label: `${letter(number)}${run.status === "ok" ? "" : " (not ok)"}: ${curve.name}`,
        colour: colourOf(number),
        dash: DASHES[names.indexOf(curve.name) % DASHES.length],
      };
    });
  });
}

function differingFacts(results) {
  const facts = results.map(
    (result) => new Map(COMPARED.flatMap((name) => flatten(result[name], name))),
  );
  const rows = distinct(facts.flatMap((own) => [...own.keys()])).map((name) => [
    name,
    ...facts.map((own) => own.get(name) ?? "–"),
  ]);
  return rows.filter(([, ...values]) => distinct(values).length > 1);
}

async function overlayPage(...some) {
  const details = await Promise.all(some.map(detailsOf));
  const curves = some.flatMap((run, number) => overlaidCurves(run, details[number], number));
  const mark = (number) => [swatch(colourOf(number)), letter(number)];
  const rows = some.map((run, number) => [
    mark(number),
    [link(run, run.work), " ", badges(run), h("small", `${run.where} · ${when(run)}`)],
    figureCell(run.figure),
  ]);
  const control = choice({ time: "By time", step: "By step" }, state.axis, (chosen) => {
    state.axis = chosen;
    render();
  });
  const xTitle = state.axis === "step" ? "Step (count)" : "Time since the first step ended (s)";
  const differing = differingFacts(details.map(({ result }) => result));
  return [
    h("h2", `${some.length} runs overlaid`),
    distinct(details.map(({ work }) => JSON.stringify(work))).length > 1 &&
      h("p.notice.warn", "These runs do different work, so their speeds are not comparable."),
    h("section.card", table(null, rows, [2])),
    h(
      "section.card",
      h("div.row", key(some.map((_, number) => [colourOf(number), letter(number)])), control),
      curves.length ? panels(curves, xTitle, [], false) : h("p.empty", "There are no curves."),
      h(
        "small",
        "A run's further curves in a panel are dotted or dashed. Point at them for their names.",
      ),
      thinningNote(curves),
    ),
    card(
      "What differs",
      !differing.length && "Nothing that is recorded.",
      differing.length > 0 &&
        h("div.scrolls", table(["", ...some.map((_, number) => mark(number))], differing)),
    ),
  ];
}
