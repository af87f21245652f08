// The figures. Each is drawn from counts over every trajectory, and returns what its card holds.

const MAX_POINTS = 500,
  MAX_AGES = 40,
  TIME_COLUMNS = 16;
const STAGE_COLOURS = {
  tasks: PINK,
  environments: ORANGE,
  sampling: BLUE,
  judge: YELLOW,
  evaluation: SKY,
  training: GREEN,
  loading: GREY,
  recovery: RED,
};
const NO_UPDATE = () => [note("No update has been made.")];

// Merges neighbouring points with `join`, so that at most MAX_POINTS remain.
function thinned(points, join) {
  const size = Math.ceil(points.length / MAX_POINTS) || 1;
  return range(Math.ceil(points.length / size)).map((at) => {
    const some = points.slice(at * size, (at + 1) * size);
    return [some[0][0], join(some.map(([, value]) => value))];
  });
}

const mean = (numbers) => sum(numbers) / numbers.length;
const thinning = (points) =>
  points > MAX_POINTS ? [note(`A point covers ${Math.ceil(points / MAX_POINTS)} updates.`)] : [];

function rewardFigure(run) {
  if (run.is_simulated) return [note("A simulation draws its rewards at random.")];
  const rewards = run.steps.map((step, version) => [version + 1, step.mean_reward]);
  const trained = rewards.filter(([, reward]) => reward !== null);
  const series = [{ name: "batch", colour: BLUE, points: thinned(trained, mean) }];
  const scored = run.evaluations.filter((each) => each.mean_reward !== null);
  [...new Set(scored.map((each) => each.source))].forEach((source, at) => {
    const own = scored.filter((each) => each.source === source);
    const colour = [ORANGE, GREEN, PINK, SKY, RED, YELLOW][at % 6];
    const points = own.map((each) => [each.version, each.mean_reward]);
    series.push({ name: `evaluation on ${source}`, colour, points });
  });
  const drawn = series.filter((each) => each.points.length);
  return drawn.length ? [...lineChart(drawn), ...thinning(trained.length)] : NO_UPDATE();
}

function lengthFigure(run) {
  const batches = Object.entries(run.lengths);
  if (!batches.length) return NO_UPDATE();
  const points = (figure) =>
    batches.map(([version, batch]) => [Number(version) + 1, figure(batch)]);
  const means = points((batch) => batch.tokens / batch.trajectories);
  const series = [
    { name: "mean", colour: BLUE, points: thinned(means, mean) },
    {
      name: "longest",
      colour: ORANGE,
      points: thinned(
        points((batch) => batch.longest),
        most,
      ),
    },
  ];
  return [...lineChart(series), ...thinning(batches.length)];
}

function ageFigure(run) {
  const ages = Object.entries(run.ages).map(([age, tokens]) => [Number(age), tokens]);
  const total = sum(ages.map(([, tokens]) => tokens));
  if (!total) return NO_UPDATE();
  const oldest = most(ages.map(([age]) => age));
  const last = Math.min(oldest, Math.max(MAX_AGES, run.release_age + 1));
  const [timely, late] = [0, 1].map(() => Array(last + 1).fill(0));
  for (const [age, tokens] of ages) {
    (age <= run.release_age ? timely : late)[Math.min(age, last)] += tokens / total;
  }
  const labels = range(last + 1).map((age) => `${age}${age === last && last < oldest ? "+" : ""}`);
  const series = [
    { name: `age ${run.release_age} or less`, colour: BLUE, shares: timely },
    { name: "older", colour: ORANGE, shares: late },
  ];
  return [
    ...barChart(labels, series, "versions", { overlaid: true }),
    note(
      `${percent(sum(timely))} of ${count(total)} tokens came in time. The oldest was ${oldest}.`,
    ),
  ];
}

function biasFigure({ admitted, trained, is_simulated }) {
  if (!admitted.trajectories) return [note("Nothing has been admitted.")];
  const digits = Object.keys(admitted.by_length).map(Number),
    first = least(digits);
  const bins = range(most(digits) - first + 1).map((each) => first + each);
  const tallies = [
    ["admitted", GREY, admitted],
    ["trained", BLUE, trained],
  ].filter(([, , tally]) => tally.trajectories);
  const series = tallies.map(([name, colour, tally]) => ({
    name: `${name}, mean ${count(tally.tokens / tally.trajectories)}`,
    colour,
    shares: bins.map((bin) => (tally.by_length[bin] ?? 0) / tally.trajectories),
  }));
  const labels = bins.map((bin) => count(bin && 2 ** (bin - 1)));
  const counted = is_simulated ? "its whole length" : "what it has sampled";
  return [
    ...barChart(labels, series, "sampled tokens, from"),
    note(`Unfinished work counts with ${counted}. Trained is all that reached the trainer.`),
  ];
}

function sourceFigure({ admitted, trained }) {
  const cell = (tally, source) => {
    const number = Object.hasOwn(tally.by_source, source) ? tally.by_source[source] : 0;
    return `${count(number)} (${percent(number / tally.trajectories)})`;
  };
  const sources = Object.keys(admitted.by_source);
  const rows = sources.map((source) => [source, cell(admitted, source), cell(trained, source)]);
  return [table(["source", "admitted", "trained"], rows)];
}

function ledgerFigure({ ledger }) {
  const { admitted, ...outcomes } = ledger;
  const row = ([name, number]) => [name, count(number), percent(number / admitted)];
  const rows = [...Object.entries(outcomes), ["admitted", admitted]].map(row);
  return [table(["outcome", "trajectories", "share"], rows)];
}

function timeFigure({ periods, stages }) {
  const seconds = (period) => sum(Object.values(period.stage_s));
  const timed = periods.filter(seconds);
  if (!timed.length) return [note("No time has been recorded.")];
  const used = stages.filter((stage) => timed.some((period) => period.stage_s[stage]));
  const [first, last] = [timed[0].end_s - seconds(timed[0]), timed.at(-1).end_s];
  const width = (last - first) / TIME_COLUMNS;
  const columns = range(TIME_COLUMNS).map((at) => {
    const start = first + at * width,
      end = start + width;
    const overlap = ({ end_s }, span) =>
      Math.max(0, Math.min(end, end_s) - Math.max(start, end_s - span));
    const part = (period) => overlap(period, seconds(period)) / seconds(period) / width;
    const share = (stage) =>
      sum(timed.map((period) => part(period) * (period.stage_s[stage] ?? 0)));
    return { start, end, shares: used.map(share) };
  });
  return stackChart(
    columns,
    used.map((name) => ({ name, colour: STAGE_COLOURS[name] })),
  );
}

function kvFigure({ periods }) {
  const tiers = [
    ["device", BLUE],
    ["host", ORANGE],
    ["disk", GREEN],
  ].map(([name, colour]) => {
    const seen = periods.filter((period) => name in period.kv_peaks);
    return { name, colour, points: seen.map((period) => [period.end_s, period.kv_peaks[name]]) };
  });
  const series = tiers.filter((each) => each.points.length);
  if (!series.length) return [note("No use of KV has been recorded.")];
  return [
    ...lineChart(series, { isTime: true, yFormat: percent, atLeast: 0.04 }),
    note("Peaks, as shares of each limit. On the device, running turns at the fullest engine."),
  ];
}

function showFigures(run) {
  const cards = [
    ["reward", "Mean reward", rewardFigure],
    ["length", "Sampled length in each batch", lengthFigure],
    ["age", "Age of tokens at the trainer", ageFigure],
    ["bias", "Lengths, trained against admitted", biasFigure],
    ["time", "What limits the run", timeFigure],
    ["kv", "KV tiers", kvFigure],
    ["ledger", "Ledger", ledgerFigure],
    ["sources", "Sources, trained against admitted", sourceFigure],
    ...(run.is_simulated ? [] : LEARNING_CARDS),
  ];
  for (const [id, title, figure] of cards) {
    find("#figures").append(html("section", { id }, html("h2", {}, title), figure(run)));
  }
}
