// Line, area and bar charts, as SVG. Each point or bar has its value as a tooltip.

const PLOT = { width: 380, height: 180, left: 46, right: 366, top: 8, bottom: 146 };
const CLOCK_STEPS = [0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600];

function roundStep(span, wanted) {
  const rough = span / wanted,
    power = 10 ** Math.floor(Math.log10(rough));
  return power * [1, 2, 5, 10].find((each) => each * power >= rough);
}

const clockStep = (span, wanted) =>
  CLOCK_STEPS.find((each) => each >= span / wanted) ?? 3600 * roundStep(span / 3600, wanted);

function ticks(low, high, step) {
  const first = Math.ceil(low / step - 1e-9);
  return range(Math.floor(high / step + 1e-9) - first + 1).map((each) => (first + each) * step);
}

// Returns an SVG with its axes drawn, and the two functions from values to coordinates.
function frame({ xLow, xHigh, xTicks, xName, values, yFormat = brief }) {
  const low = Math.min(0, least(values)),
    high = Math.max(0, most(values));
  const step = roundStep(high - low || 1, 4);
  const yLow = step * Math.floor(low / step + 1e-9);
  const yHigh = Math.max(yLow + step, step * Math.ceil(high / step - 1e-9));
  const x = (at) => PLOT.left + ((at - xLow) / (xHigh - xLow || 1)) * (PLOT.right - PLOT.left);
  const y = (at) => PLOT.bottom - ((at - yLow) / (yHigh - yLow)) * (PLOT.bottom - PLOT.top);
  const label = (text, atX, atY, anchor) =>
    svg("text", { x: atX, y: atY, "text-anchor": anchor }, text);
  const picture = svg(
    "svg",
    { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img" },
    ticks(yLow, yHigh, step).flatMap((at) => [
      svg("line", { class: "grid", x1: PLOT.left, x2: PLOT.right, y1: y(at), y2: y(at) }),
      label(yFormat(at + 0), PLOT.left - 6, y(at) + 4, "end"),
    ]),
    xTicks.map(([at, text]) => label(text, x(at), PLOT.bottom + 15, "middle")),
    label(xName, (PLOT.left + PLOT.right) / 2, PLOT.height - 3, "middle"),
  );
  return { picture, x, y };
}

function xAxis(places, isTime) {
  const xLow = least(places),
    xHigh = most(places),
    span = xHigh - xLow || 1;
  const step = isTime ? clockStep(span, 5) : Math.max(1, roundStep(span, 6));
  const xTicks = ticks(xLow, xHigh, step).map((at) => [at, isTime ? clock(at) : count(at)]);
  return { xLow, xHigh, xTicks, xName: isTime ? "time" : "update" };
}

// Each series has a name, a colour and points, as [x, y].
function lineChart(series, { isTime = false, yFormat = brief, atLeast = 0 } = {}) {
  const all = series.flatMap((each) => each.points);
  const axis = xAxis(
    all.map(([at]) => at),
    isTime,
  );
  const values = [atLeast, ...all.map(([, value]) => value)];
  const { picture, x, y } = frame({ ...axis, values, yFormat });
  for (const { name, colour, points } of series) {
    const path = points.map(([at, value]) => `${x(at)},${y(value)}`).join(" ");
    const stroke = { fill: "none", stroke: colour, "stroke-width": 1.5 };
    picture.append(svg("polyline", { points: path, ...stroke }));
    for (const [at, value] of points) {
      const fill = points.length > 40 ? "transparent" : colour;
      const tip = `${name} at ${isTime ? clock(at) : count(at)}: ${yFormat(value)}`;
      picture.append(
        svg("circle", { cx: x(at), cy: y(value), r: 2.5, fill }, svg("title", {}, tip)),
      );
    }
  }
  return [picture, legend(series)];
}

function block(left, right, top, bottom, fill, tip) {
  const place = { x: left, y: top, width: right - left, height: bottom - top };
  return svg("rect", { ...place, fill, "shape-rendering": "crispEdges" }, svg("title", {}, tip));
}

// Each series has a name, a colour and a share for each label.
function barChart(labels, series, xName, { overlaid = false } = {}) {
  const every = Math.ceil(labels.length / 7),
    width = 0.84 / (overlaid ? 1 : series.length);
  const xTicks = labels.map((text, at) => [at + 0.5, text]).filter((_, at) => at % every === 0);
  const values = series.flatMap((each) => each.shares);
  const axis = { xLow: 0, xHigh: labels.length, xTicks, xName };
  const { picture, x, y } = frame({ ...axis, values, yFormat: percent });
  series.forEach(({ name, colour, shares }, place) => {
    shares.forEach((share, at) => {
      const left = at + 0.08 + (overlaid ? 0 : place * width);
      const tip = `${name}, ${labels[at]}: ${percent(share)}`;
      if (share) picture.append(block(x(left), x(left + width), y(share), y(0), colour, tip));
    });
  });
  return [picture, legend(series)];
}

// Each column has its start and end, and a share for each of the layers.
function stackChart(columns, layers) {
  const axis = xAxis(
    columns.flatMap((each) => [each.start, each.end]),
    true,
  );
  const { picture, x, y } = frame({ ...axis, values: [1], yFormat: percent });
  for (const { start, end, shares } of columns) {
    let below = 0;
    shares.forEach((share, at) => {
      const { name, colour } = layers[at],
        tip = `${name} at ${clock(end)}: ${percent(share)}`;
      if (share) picture.append(block(x(start), x(end), y(below + share), y(below), colour, tip));
      below += share;
    });
  }
  return [picture, legend(layers)];
}
