// What shows why a run learns or does not: the trainer's figures, each source's, and whole groups.

const LINE_COLOURS = [BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW, GREY];
const MAX_LINES = 8;

// `named` has a list of [version, value] for each name.
function curves(named, options) {
  const series = named
    .filter(([, points]) => points.length)
    .slice(0, MAX_LINES)
    .map(([name, points], at) => ({
      name,
      colour: LINE_COLOURS[at],
      points: thinned(points, mean),
    }));
  return series.length ? lineChart(series, options) : [note("The trainer has not reported this.")];
}

const pointsOf = (run, name) =>
  run.scalars.flatMap((own, at) => (Object.hasOwn(own, name) ? [[at + 1, own[name]]] : []));

const scalarFigure = (names) => (run) =>
  curves(Object.entries(names).map(([label, name]) => [label, pointsOf(run, `update/${name}`)]));

function gatedFigure({ gated_by_age }) {
  if (!gated_by_age.length) return [note("The trainer has not reported this.")];
  const shares = gated_by_age.map((each) => each.gated / each.tokens);
  return barChart(
    gated_by_age.map((each) => String(each.age)),
    [{ name: "masked or clipped for their ratio", colour: RED, shares }],
    "age of the token, in versions",
  );
}

function sourceCurves(run) {
  const names = Object.keys(run.by_source);
  if (!names.length) return [note("No trajectory has finished.")];
  const kinds = [...new Set(Object.values(run.by_source).flatMap(Object.keys))];
  const select = html(
    "select",
    { "aria-label": "Figure" },
    kinds.map((kind) => html("option", { value: kind }, kind)),
  );
  const chart = html("div", {});
  select.onchange = () =>
    chart.replaceChildren(
      ...curves(names.map((name) => [name, pointsOf(run, `source/${name}/${select.value}`)])),
    );
  select.onchange();
  const cut = `The first ${MAX_LINES} are drawn. The summary has them all.`;
  return [
    html("div", { class: "controls" }, select),
    chart,
    ...(names.length > MAX_LINES ? [note(cut)] : []),
  ];
}

function solvedFigure({ solved }, kind) {
  const { count: found, listed } = solved[kind];
  const rule = `of ${count(solved.tasks)} tasks that were tried twice or more`;
  return [
    note(`${count(found)} ${rule}. A reward of ${solved.pass_reward} counts as solved.`),
    ...(listed.length ? [table(["source", "task", "tries"], listed)] : []),
  ];
}

const LEARNING_CARDS = [
  ["entropy", "Entropy of each token", scalarFigure({ nats: "entropy" })],
  [
    "kl",
    "KL for each token",
    scalarFigure({
      "from the sampler": "sampler_kl",
      "from version 0": "reference_kl",
      "from the teachers": "teacher_kl",
    }),
  ],
  ["norm", "Gradient norm", scalarFigure({ "before clipping": "grad_norm" })],
  [
    "experts",
    "Experts",
    (run) =>
      pointsOf(run, "update/expert_load").length
        ? scalarFigure({
            "the busiest over the mean": "expert_load",
            "share that was idle": "idle_experts",
            "share of choices that replay changed": "rerouted_share",
          })(run)
        : [note("The trainer has reported no experts.")],
  ],
  ["gated", "Gated tokens, by age", gatedFigure],
  ["by-source", "Each source and data_source", sourceCurves],
  ["never", "Tasks that are never solved", (run) => solvedFigure(run, "never")],
  ["always", "Tasks that are always solved", (run) => solvedFigure(run, "always")],
];

function showGroups({ groups }) {
  const section = find("#groups"),
    select = section.querySelector("select");
  if (!groups.length) return section.remove();
  groups.forEach(([first], at) =>
    select.append(html("option", { value: at }, `${first.id}…: ${first.task.slice(0, 80)}`)),
  );
  const column = (each) =>
    html(
      "div",
      {},
      html("p", {}, html("b", {}, each.id), ` ${fateOf(each)}`),
      html("pre", { tabindex: 0 }, html("span", {}, each.parts.map(partOf))),
    );
  select.onchange = () => find("#members").replaceChildren(...groups[select.value].map(column));
  select.onchange();
}
