// One trajectory's tokens at a time. Each sampled token has its version's colour and label.

const VERSION_TINTS = ["#cfe6f5", "#fbe3b4", "#c4ebdd", "#f3d5e5", "#e3dcf7", "#f1efb8"];

function fateOf(each) {
  const figure = (name, value) => (value === null ? [] : [`${name} ${+value.toPrecision(4)}`]);
  const trained = each.trained_at === null ? "" : ` from version ${each.trained_at}`;
  const ended = each.stop_reason === null ? [] : [`ended: ${each.stop_reason}`];
  const figures = [...figure("reward", each.reward), ...figure("advantage", each.advantage)];
  return [`${each.outcome}${trained}`, ...figures, ...ended].join("; ");
}

function partOf(part) {
  if (part.type === "Read") return part.text;
  if (part.type === "Remark") return html("span", { class: "remark" }, part.text);
  const tokens = part.texts.map((text, at) =>
    html("span", { "data-logprob": part.logprobs[at] }, text),
  );
  const run = html("span", { class: "drawn", "data-version": part.version }, tokens);
  run.style.background = VERSION_TINTS[part.version % VERSION_TINTS.length];
  return run;
}

// Returns a function that opens a trajectory's transcript, if the page has it.
function showTranscripts(run) {
  const section = find("#transcripts"),
    select = section.querySelector("select");
  const byId = new Map(run.transcripts.map((each) => [each.id, each]));
  if (!byId.size) {
    const why = run.is_simulated ? "A simulation has no text." : "Nothing has been sampled.";
    section.replaceChildren(section.querySelector("h2"), note(why));
    return () => {};
  }
  const versions = (each) => new Set(each.parts.flatMap((part) => part.version ?? [])).size;
  for (const each of run.transcripts.toSorted((a, b) => versions(b) - versions(a))) {
    const spread = `${versions(each)} version${versions(each) === 1 ? "" : "s"}`;
    select.append(
      html("option", { value: each.id }, `${each.id}, ${spread}: ${each.task.slice(0, 80)}`),
    );
  }
  select.onchange = () => {
    const each = byId.get(select.value);
    find("#fate").textContent = fateOf(each);
    find("#token").textContent = "Point at a token for its version, age and log-probability.";
    find("#tokens").replaceChildren(html("span", {}, each.parts.map(partOf)));
  };
  select.onchange();
  find("#tokens").onpointerover = ({ target }) => {
    if (!("logprob" in target.dataset)) return;
    const { version } = target.parentNode.dataset,
      { trained_at } = byId.get(select.value);
    const age = trained_at === null ? "" : `, age ${trained_at - version} at the trainer`;
    find("#token").textContent =
      `version ${version}${age}, log-probability ${target.dataset.logprob}`;
  };
  const sample =
    byId.size < run.size
      ? `${count(byId.size)} of ${count(run.size)} trajectories: the ${run.most_carried} that span the ` +
        "most versions, and others that have sampled, at random. `rollover report --show ID` adds one, whole. "
      : "";
  const ids = run.has_tokenizer ? "" : " The run has no tokenizer.json, so these are token ids.";
  section.append(note(`${sample}Grey text was given to the model.${ids}`));
  return (id) => {
    if (!byId.has(id)) return;
    select.value = id;
    select.onchange();
    section.scrollIntoView();
  };
}
