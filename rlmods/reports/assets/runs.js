// The line style of each run, and the checkboxes that select the runs of the charts.
const COLOURS = [
  "#2f6fde", "#e4572e", "#1b8a6b", "#9b5de5", "#e0a100", "#00b8d4",
  "#e0409a", "#1f2430", "#7cb518", "#8c564b", "#9aa3b2", "#f7a8c4",
];
const DASH_PATTERNS = [[], [7, 3], [2, 2], [9, 2, 2, 2]];
const runCheckboxes = [...document.querySelectorAll("#run-legend input")];

function getRun(name) {
  return runs.find((run) => run.name === name);
}

function getSelectedRuns() {
  return runs.filter((_, index) => runCheckboxes[index].checked);
}

function getLineStyle(run) {
  const index = runs.indexOf(run);
  const pattern = DASH_PATTERNS[Math.floor(index / COLOURS.length) % DASH_PATTERNS.length];
  return { color: COLOURS[index % COLOURS.length], dash: pattern.map((length) => `${length}px`).join(",") || "solid" };
}

for (const swatch of document.querySelectorAll(".swatch line")) {
  const { color, dash } = getLineStyle(runs[swatch.dataset.run]);
  Object.assign(swatch.style, { stroke: color, strokeDasharray: dash === "solid" ? "none" : dash });
}
