// A lane for each trajectory that is alive in the window of time that is shown.

const LANE_KINDS = {
  sampling: { name: "sampling", colour: BLUE },
  tool_call: { name: "tool call", colour: ORANGE },
  queued: { name: "queued", colour: SKY },
  carried: { name: "carried", colour: PINK },
  reset: { name: "set-up", colour: YELLOW },
  restart: { name: "resuming", colour: RED },
  finished: { name: "finished, waiting for its update", colour: GREY },
  update: { name: "update", colour: "#e2f3ec" },
};
const FIRST_UPDATES = 12,
  AXIS_PX = 18,
  TALLEST_LANE_PX = 14;

// The index of the first update that ends after this moment.
function updateAfter(steps, moment) {
  let [low, high] = [0, steps.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    [low, high] = steps[middle].end_s > moment ? [low, middle] : [middle + 1, high];
  }
  return low;
}

// A stretch is [kind, start, end]. Splits one, and gives `kind` to its parts within `intervals`.
function overlaid([own, start, end], kind, intervals) {
  const parts = [];
  for (const [from, to] of intervals.filter(([from, to]) => from < end && to > start)) {
    parts.push([own, start, from], [kind, Math.max(start, from), Math.min(end, to)]);
    start = Math.min(end, to);
  }
  return [...parts, [own, start, end]].filter(([, from, to]) => to > from);
}

// Returns the lane with its stretches, and the times at which updates began while it was running.
function drawable(lane, { steps, doings, restarts }) {
  const [start, end] = [lane.edges_s[0], lane.edges_s.at(-1)];
  const met = steps.slice(updateAfter(steps, start), updateAfter(steps, end) + 1);
  const pauses = met.filter((step) => step.pauses).map((step) => [step.start_s, step.end_s]);
  const isAtEngine = ([kind]) => kind === "sampling" || kind === "queued";
  const stretches = lane.doing
    .map((code, at) => [doings[code], lane.edges_s[at], lane.edges_s[at + 1]])
    .flatMap((each) => overlaid(each, "restart", restarts))
    .flatMap((each) => (isAtEngine(each) ? overlaid(each, "carried", pauses) : [each]));
  const update = steps[lane.trained_at];
  if (update?.start_s > end) stretches.push(["finished", end, update.start_s]);
  const crossings = met.map((step) => step.start_s).filter((at) => start < at && at < end);
  return { ...lane, stretches, crossings, start, end: stretches.at(-1)?.[2] ?? end };
}

class Timeline {
  constructor(run, open) {
    this.run = run;
    this.canvas = find("canvas");
    this.lanes = run.lanes.map((lane) => drawable(lane, run));
    this.first = least(run.lanes.map((lane) => lane.edges_s[0]));
    this.last = Math.max(
      this.first + 0.1,
      run.elapsed_s,
      ...run.lanes.map((e) => e.edges_s.at(-1)),
    );
    const { steps } = run,
      middle = (steps.length - FIRST_UPDATES) >> 1;
    if (middle > 0) this.show(steps[middle - 1].end_s, steps[middle + FIRST_UPDATES - 1].end_s);
    else this.show(this.first, this.last);
    this.listen(open);
  }

  show(start, end) {
    const whole = this.last - this.first,
      span = Math.min(whole, Math.max(0.1, end - start));
    this.start = Math.max(this.first, Math.min(start, this.last - span));
    this.span = span;
    find("#pan").disabled = span >= whole;
    find("#pan").value = span >= whole ? 0 : (1000 * (this.start - this.first)) / (whole - span);
    this.draw();
  }

  zoom(factor) {
    const middle = this.start + this.span / 2,
      half = (factor * this.span) / 2;
    this.show(middle - half, middle + half);
  }

  listen(open) {
    const { canvas } = this;
    const moment = (event) => this.start + (event.offsetX / canvas.clientWidth) * this.span;
    const lane = (event) => this.shown[Math.floor((event.offsetY - AXIS_PX) / this.lanePx)];
    let pressed = null;
    canvas.onpointerdown = (event) => (pressed = { x: event.offsetX, at: moment(event) });
    canvas.onpointerup = (event) => {
      const ends = pressed &&
        Math.abs(event.offsetX - pressed.x) > 5 && [pressed.at, moment(event)];
      if (ends) this.show(Math.min(...ends), Math.max(...ends));
      else if (lane(event)) open(lane(event).id);
      pressed = null;
    };
    canvas.onpointermove = (event) => this.describe(lane(event), moment(event));
    find("#zoom-in").onclick = () => this.zoom(0.5);
    find("#zoom-out").onclick = () => this.zoom(2);
    find("#whole").onclick = () => this.show(this.first, this.last);
    find("#pan").oninput = ({ target }) => {
      const start = this.first + (target.value / 1000) * (this.last - this.first - this.span);
      this.show(start, start + this.span);
    };
    addEventListener("resize", () => this.draw());
  }

  describe(lane, moment) {
    const readout = find("#pointed");
    if (!lane) {
      const more = this.run.transcripts.length
        ? " Click one that has a transcript to open it."
        : "";
      readout.textContent = `${count(this.shown.length)} lanes. Drag to zoom, or point at one.${more}`;
      return;
    }
    const [kind, from, to] = lane.stretches.find(([, a, b]) => a <= moment && moment < b) ?? [];
    const doing = kind ? `; ${LANE_KINDS[kind].name} for ${clock(to - from)}` : "";
    const trained = lane.trained_at === null ? "" : ` from version ${lane.trained_at}`;
    const name = `${lane.id} of ${lane.group}, on ${lane.task} of ${lane.source}`;
    readout.textContent = `${name}: ${lane.outcome}${trained}${doing}`;
  }

  draw() {
    const { canvas, start, span } = this,
      end = start + span;
    const width = canvas.clientWidth,
      height = canvas.clientHeight;
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    const pen = canvas.getContext("2d"),
      x = (moment) => ((moment - start) / span) * width;
    pen.scale(devicePixelRatio, devicePixelRatio);
    this.drawAxes(pen, x, height);
    this.shown = this.lanes.filter((lane) => lane.start <= end && lane.end >= start);
    this.lanePx = Math.min(TALLEST_LANE_PX, (height - 2 * AXIS_PX) / this.shown.length);
    const full = Math.max(1, this.lanePx - (this.lanePx > 3));
    this.shown.forEach(({ stretches, crossings }, at) => {
      for (const [kind, from, to] of stretches) {
        if (to < start || from > end) continue;
        const thickness = kind === "finished" ? Math.min(1, this.lanePx / 2) : full;
        const top = AXIS_PX + at * this.lanePx + (full - thickness) / 2;
        const left = Math.max(0, x(from));
        pen.fillStyle = LANE_KINDS[kind].colour;
        pen.fillRect(left, top, Math.max(0.5, Math.min(width, x(to)) - left), thickness);
      }
      pen.fillStyle = LANE_KINDS.carried.colour;
      for (const moment of crossings) pen.fillRect(x(moment), AXIS_PX + at * this.lanePx, 2, full);
    });
    this.describe();
  }

  drawAxes(pen, x, height) {
    const { steps } = this.run,
      end = this.start + this.span;
    pen.font = "11px system-ui, sans-serif";
    let free = 0;
    for (let n = updateAfter(steps, this.start); steps[n]?.start_s < end; n++) {
      const left = Math.max(0, x(steps[n].start_s)),
        label = `v${n} → v${n + 1}`;
      pen.fillStyle = LANE_KINDS.update.colour;
      pen.fillRect(left, AXIS_PX, Math.max(0.5, x(steps[n].end_s) - left), height - 2 * AXIS_PX);
      pen.fillStyle = "#5b6675";
      if (left >= free) {
        pen.fillText(label, left, AXIS_PX - 5);
        free = left + pen.measureText(label).width + 14;
      }
    }
    pen.fillStyle = "#5b6675";
    for (const moment of ticks(this.start, end, clockStep(this.span, x(end) / 90))) {
      pen.fillRect(x(moment), height - AXIS_PX, 1, 12);
      pen.fillText(clock(moment), x(moment) + 4, height - 4);
    }
  }
}

function showTimeline(run, open) {
  const section = find("#timeline"),
    shown = run.lanes.length + run.untimed;
  const coarse = run.lanes.filter((lane) => lane.is_coarse).length;
  const notes = [
    shown < run.size
      ? `A sample of ${count(shown)} of ${count(run.size)} trajectories: the ${run.most_carried} that ` +
        `span the most versions${run.named ? ", those asked for" : ""}, and others drawn at random. ` +
        "The figures below count all of them."
      : !run.untimed && `All ${count(run.size)} trajectories, each from its last attempt's start.`,
    coarse &&
      `Lanes of over ${run.max_spans} spans (${count(coarse)} here) are drawn more coarsely.`,
    run.untimed && `Left out, as they were stored without a timeline: ${count(run.untimed)}.`,
  ];
  if (run.lanes.length) {
    const isUsed = (each) => each !== LANE_KINDS.restart || run.restarts.length;
    const kinds = Object.values(LANE_KINDS).filter(isUsed);
    find("canvas").before(legend(kinds));
    new Timeline(run, open);
  } else section.replaceChildren(section.querySelector("h2"));
  section.append(note(notes.filter(Boolean).join(" ")));
}
