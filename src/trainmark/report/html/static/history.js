// Comparable runs over time, and where their speed changed.

function historyCard({ title, subtitle, unit, points, levels, changes, fewest_runs }) {
  const shown = points.filter((point) => state.shown.has(runs[point.run]));
  if (shown.length < 2) return null;
  const timeOf = (run) => runs[run].started.replace("Z", ""); // Plotly then leaves it in UTC
  const describe = () => {
    const steady = levels.map(({ first, last, value }) => ({
      x: [timeOf(first), timeOf(last)],
      y: [value, value],
      mode: "lines",
      line: { color: styleOf("--muted"), width: 1.5 },
      hoverinfo: "skip",
    }));
    const dated = shown.map((point) => ({ ...point, x: timeOf(point.run) }));
    const include = [0.95, 1.05].map((share) => share * levels[0].value); // or noise looks large
    const layout = {
      margin: { l: 8, r: 12, t: 22, b: 8 },
      xaxis: axis("Started (UTC)", { type: "date" }),
      yaxis: axis(`Throughput (${unit})`, { autorangeoptions: { include } }),
      shapes: changes.map(({ run }) => ({
        ...{ type: "line", x0: timeOf(run), x1: timeOf(run), yref: "paper", y0: 0, y1: 1 },
        line: { color: colourOf(5), dash: "dash", width: 1.5 },
      })),
      annotations: changes.map(({ run, text }) => ({
        ...{ text, x: timeOf(run), yref: "paper", y: 1, yanchor: "bottom", showarrow: false },
        font: { color: styleOf("--text"), size: 12 },
      })),
    };
    return { traces: [...steady, pointsTrace(dated, 0, "markers")], layout };
  };
  const rows = changes.map(({ before, run, text, differences }) => [
    h("a", { href: addressOf(runs[before], runs[run]) }, when(runs[run])),
    text,
    differences.length ? differences.map((each) => h("div", each)) : "Nothing that is recorded",
  ]);
  const withoutChange =
    points.length < fewest_runs
      ? `Too few runs to look for a change point, which takes ${fewest_runs}.`
      : `No change point was found in ${count(points.length, "run")}.`;
  return card(
    title,
    subtitle,
    chart(260, describe),
    rows.length ? table(["From", "Speed", "What changed"], rows, [1]) : h("small", withoutChange),
  );
}

const overTime = () =>
  gallery(
    "Valid runs with the same workload, settings and hardware. A hollow point is a run in doubt.",
    index.history.map(historyCard).filter(Boolean),
    "This needs at least two comparable runs.",
  );
