const report = JSON.parse(find("#data").textContent);
document.title = `${report.name}: Rollover report`;
find("#name").textContent = report.name;
find("#kind").textContent = find("#kind").className = report.is_simulated ? "simulated" : "real";
for (const [name, text] of Object.entries(report.lines)) {
  find("#summary").append(html("dt", {}, name), html("dd", {}, text));
}
showFigures(report);
showGroups(report);
showTimeline(report, showTranscripts(report));
