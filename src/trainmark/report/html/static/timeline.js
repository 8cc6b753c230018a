// Curves in panels, one above the other, on one time axis.

const PANEL_HEIGHT = 140;
const PANEL_GAP = 18;
const AXIS_HEIGHT = 48;
const WIDEST_LINEAR_RANGE = 8; // of step times; beyond it, the first step would flatten the rest

const PHASE_NAMES = { startup: "start-up", warmup: "warm-up", measure: "measured" };
const phaseName = (phase) => (Object.hasOwn(PHASE_NAMES, phase) ? PHASE_NAMES[phase] : phase);

/** Translucent, by phase. What is measured stays clear. */
function phaseColours(phases) {
  const own = {
    startup: "#8888882b",
    finish: "#8888882b",
    warmup: "#e69f0038",
    measure: "#88888800",
  };
  const names = distinct(phases.map(([, , name]) => name));
  const others = names.filter((name) => !Object.hasOwn(own, name));
  const colour = (name) =>
    others.includes(name) ? `${colourOf(2 + others.indexOf(name))}30` : own[name];
  return new Map(names.map((name) => [name, colour(name)]));
}

function valueAxis(panel, curves) {
  const values = curves.flatMap((curve) => curve.value).filter((value) => value !== null);
  const ordered = values.sort((a, b) => a - b);
  const isWide = ordered.at(-1) > WIDEST_LINEAR_RANGE * ordered[ordered.length >> 1];
  const scale =
    panel.startsWith("Step time") && isWide
      ? {
          type: "log",
          dtick: ordered.at(-1) > 100 * ordered[0] ? 1 : "D2",
          minorloglabels: "complete",
        }
      : { rangemode: /^(Loss|Accuracy)/.test(panel) ? "normal" : "tozero", nticks: 5 };
  return axis(panel, {
    ...scale,
    fixedrange: true,
    zeroline: true,
    zerolinecolor: styleOf("--line"),
  });
}

/** Each curve has `panel`, `label`, `x`, `value`, `colour` and `dash`. */
function panels(curves, xTitle, phases = [], keyed = true) {
  const names = index.panels.filter((name) => curves.some((curve) => curve.panel === name));
  const height = names.length * PANEL_HEIGHT;
  const traces = curves.map((curve) => ({
    x: curve.x,
    y: curve.value,
    yaxis: `y${names.indexOf(curve.panel) + 1}`,
    name: plain(curve.label),
    mode: curve.x.length < 25 && (curve.step || curve.x.length < 2) ? "lines+markers" : "lines",
    line: { color: curve.colour, dash: curve.dash, width: 1.5, simplify: false },
    marker: { size: 5 },
    hoverlabel: { namelength: -1 },
  }));
  const colours = phaseColours(phases);
  const layout = {
    margin: { l: 64, r: 8, t: 0, b: AXIS_HEIGHT },
    hovermode: "x unified",
    xaxis: axis(xTitle, { anchor: `y${names.length}`, ...RULED }),
    shapes: phases.map(([x0, x1, name]) => ({
      ...{ type: "rect", name: plain(name), x0, x1, yref: "paper", y0: 0, y1: 1, layer: "below" },
      ...{ fillcolor: colours.get(name), line: { width: 0 } },
    })),
    annotations: [],
  };
  names.forEach((name, row) => {
    const own = curves.filter((curve) => curve.panel === name);
    const top = 1 - (row * PANEL_HEIGHT + PANEL_GAP) / height;
    const domain = [1 - (row + 1) / names.length, top];
    layout[`yaxis${row ? row + 1 : ""}`] = { ...valueAxis(name, own), domain };
    const mark = (curve) => `<span style="color:${curve.colour}">●</span> ${plain(curve.label)}`;
    const text = distinct(own.map(mark)).join("  ");
    const place = {
      xref: "paper",
      x: 1,
      xanchor: "right",
      yref: "paper",
      y: top,
      yanchor: "bottom",
    };
    if (keyed) layout.annotations.push({ text, ...place, yshift: -2, showarrow: false });
  });
  return chart(height + AXIS_HEIGHT, () => ({ traces, layout }));
}

const thinningNote = (curves) =>
  curves.some((curve) => curve.thinned) &&
  h("small", "Long curves are thinned to the lowest and highest point of each stretch.");

function timelineCard({ axis: xTitle, curves, phases }) {
  const drawn = curves.map((curve) => {
    const names = distinct(
      curves.filter(({ panel }) => panel === curve.panel).map(({ name }) => name),
    );
    return {
      ...curve,
      x: curve.time,
      label: curve.name,
      colour: colourOf(names.indexOf(curve.name)),
    };
  });
  const shaded = [...phaseColours(phases)].filter(([name]) => name !== "finish");
  return card(
    "Timeline",
    "Drag to zoom, and double-click to go back.",
    key(
      shaded.map(([name, colour]) => [
        `${colour}; outline: 1px solid var(--line)`,
        phaseName(name),
      ]),
    ),
    panels(drawn, xTitle, phases),
    thinningNote(curves),
  );
}
