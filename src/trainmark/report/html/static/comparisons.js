// Several runs side by side: bars, scaling, and bandwidth against size.

const BAR_HEIGHT = 18;
const LABEL_HEIGHT = 16;
const LETTER_WIDTH = 7;

/** Each figure's lines, holding at each x the newest run that the filters show. */
function filtered(figures) {
  const newest = (points) => {
    const shown = points.filter((point) => state.shown.has(runs[point.run]));
    return [...new Map(shown.map((point) => [point.x, point])).values()];
  };
  const linesOf = (figure) =>
    figure.lines.map((line) => ({ ...line, points: newest(line.points) }));
  return figures
    .map((figure) => ({ ...figure, lines: linesOf(figure).filter((line) => line.points.length) }))
    .filter((figure) => figure.lines.length);
}

function gallery(explanation, cards, otherwise, control) {
  return [
    h("div.row", h("p.muted", explanation), control),
    cards.length ? h("div.cards", cards) : empty(otherwise),
  ];
}

const frameworks = distinct(runs.map((run) => run.framework))
  .sort()
  .reverse();

function barChart({ lines, unit }) {
  const bars = lines
    .map(({ label, points: [point] }) => ({ ...point, label }))
    .sort((a, b) => b.value - a.value);
  const leastHeight = 50 + bars.length * (BAR_HEIGHT + LABEL_HEIGHT + 8);
  return chart(leastHeight, (width) => {
    const wrap = new RegExp(`\\S.{0,${Math.floor(width / LETTER_WIDTH)}}(?=\\s|$)|\\S+`, "g");
    const labels = bars.map((bar) => (bar.label.match(wrap) ?? []).map(plain));
    let bottom = 0; // the y axis counts pixels from the top
    const middles = labels.map((rows) => {
      bottom += rows.length * LABEL_HEIGHT + BAR_HEIGHT + 8;
      return bottom - BAR_HEIGHT / 2 - 4;
    });
    const reach = (bar) => bar.high ?? bar.value;
    const note = (text, x, y, yanchor, xshift, colour) => ({
      ...{ text, x, y, yanchor, xshift, xanchor: "left", align: "left", showarrow: false },
      font: { size: 12, color: styleOf(colour) },
    });
    const doubted = (bar) => runs[bar.run].doubts.length > 0;
    const caveat = (bar) => (doubted(bar) ? " (in doubt)" : bar.interval ? "" : " (no interval)");
    const figure = (bar) => bar.number + caveat(bar);
    const colours = bars.map((bar) => colourOf(frameworks.indexOf(runs[bar.run].framework)));
    const stripes = { bgcolor: colours, fgcolor: styleOf("--card"), size: 7 };
    const trace = {
      type: "bar",
      orientation: "h",
      x: bars.map((bar) => bar.value),
      y: middles,
      width: BAR_HEIGHT,
      marker: {
        color: colours,
        pattern: { shape: bars.map((bar) => (doubted(bar) ? "/" : "")), ...stripes },
      },
      error_x: errorBars(bars, styleOf("--text")),
      ...aboutRuns(bars),
    };
    const room = (bar) => 20 + LETTER_WIDTH * figure(bar).length; // in pixels, after the bar
    const end = Math.max(...bars.map((bar) => reach(bar) / (1 - room(bar) / width)));
    const layout = {
      height: bottom + 50,
      margin: { l: 4, r: 4, t: 0, b: 50 },
      xaxis: axis(`Throughput (${unit})`, { ...RULED, range: [0, end], fixedrange: true }),
      yaxis: { range: [bottom, 0], visible: false, fixedrange: true },
      annotations: bars.flatMap((bar, row) => [
        note(labels[row].join("<br>"), 0, middles[row] - BAR_HEIGHT / 2, "bottom", -2, "--muted"),
        note(figure(bar), reach(bar), middles[row], "middle", 4, "--text"),
      ]),
    };
    return { traces: [trace], layout };
  });
}

function compare() {
  const all = filtered(index.bars[state.across]).sort((a, b) => b.lines.length - a.lines.length);
  const isSameWork = state.across === "setups";
  const figures = all.filter((figure) => !isSameWork || figure.lines.length > 1);
  const explanation = isSameWork
    ? "Work that ran on several setups. In each chart, every device does the same work."
    : "Each chart is one setup. Its bars do different work, so a longer bar is not a better one.";
  const control = choice(
    { setups: "Across frameworks and machines", work: "Across models" },
    state.across,
    (across) => {
      state.across = across;
      render();
    },
  );
  const warning = (figure) =>
    !isSameWork && figure.lines.length > 1 && h("span.badge.warn", "The work differs");
  return gallery(
    `${explanation} A bar is the newest ok run of its kind, with its interval.`,
    figures.map((figure) => card(figure.title, figure.subtitle, warning(figure), barChart(figure))),
    all.length
      ? "No work ran on more than one setup. Choose “Across models” to see these runs."
      : "None of these runs has a valid throughput.",
    control,
  );
}

const byX = (points) => points.toSorted((a, b) => a.x - b.x);
const lineTraces = (lines) =>
  lines.map((line, number) => pointsTrace(byX(line.points), number, "lines+markers"));
const lineKey = (lines) => lines.map((line, number) => [colourOf(number), line.label]);

function scalingCard({ title, subtitle, unit, lines }) {
  const points = byX(lines.flatMap((line) => line.points));
  const counts = distinct(points.map((point) => point.x));
  if (counts.length < 2) return null;
  const base = points.filter(({ x }) => x === counts[0]).sort((a, b) => b.value - a.value)[0];
  const ideal = (devices) => (base.value * devices) / base.x;
  const idealTrace = {
    x: counts,
    y: counts.map(ideal),
    mode: "lines",
    line: { color: styleOf("--muted"), dash: "dash", width: 1.5 },
    hoverinfo: "skip",
  };
  const layout = {
    xaxis: axis("Devices (count)", { tickvals: counts }),
    yaxis: axis(`Throughput (${unit})`, { rangemode: "tozero" }),
  };
  const rows = lines.flatMap((line) =>
    byX(line.points)
      .filter(({ x }) => x > base.x)
      .map(({ run, x, text, value }) => [
        link(runs[run], line.label),
        x,
        text,
        percent(value / ideal(x)),
      ]),
  );
  return card(
    title,
    subtitle,
    chart(260, () => ({ traces: [idealTrace, ...lineTraces(lines)], layout })),
    key([...lineKey(lines), [styleOf("--muted"), `ideal, from ${count(base.x, "device")}`]]),
    table(["Run", "Devices", "Throughput", "Of ideal"], rows, [1, 2, 3]),
  );
}

const scaling = () =>
  gallery(
    "The same work on each device, on more and more of them. A hollow point is a run in doubt.",
    filtered(index.scaling).map(scalingCard).filter(Boolean),
    "This needs ok runs that differ only in the number of devices. On a CPU, give each the same --threads.",
  );

function bytesText(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes) / 10));
  return `${bytes / 1024 ** power} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function bandwidthCard({ title, subtitle, unit, lines }) {
  const sizes = distinct(lines.flatMap((line) => line.points.map((point) => point.x)));
  if (sizes.length < 2) return null;
  const [least, most] = [Math.min(...sizes), Math.max(...sizes)].map(Math.log2);
  const describe = (width) => {
    const stride = Math.ceil((most - least + 1) / (width / 90));
    const ticks = [];
    for (let power = Math.floor(least); power < most + stride; power += stride)
      ticks.push(2 ** power);
    const layout = {
      xaxis: axis("Size (bytes)", {
        ...{ type: "log", tickvals: ticks, ticktext: ticks.map(bytesText) },
        range: [Math.floor(least) - 0.4, Math.ceil(most) + 0.4].map(
          (power) => power * Math.log10(2),
        ),
      }),
      yaxis: axis(`Bandwidth (${unit})`, { rangemode: "tozero" }),
    };
    return { traces: lineTraces(lines), layout };
  };
  return card(title, subtitle, chart(300, describe), key(lineKey(lines)));
}

const bandwidth = () =>
  gallery(
    "The newest ok run at each size. A hollow point is a run in doubt.",
    filtered(index.bandwidth).map(bandwidthCard).filter(Boolean),
    "This needs several sizes, as from: trainmark run allreduce --devices 2 --size 1k:64M",
  );
