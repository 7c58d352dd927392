// The charts of the metrics.
const MAIN_METRICS = [
  "reward/mean", "eval/reward/mean", "eval/pass@1", "loss", "eval/loss", "accuracy", "eval/accuracy", "entropy", "kl",
  "reply_length", "turns", "tool_calls", "tool_errors", "episode_length", "truncated", "groups/no_signal", "mismatch",
  "grad_norm", "clip_ratio", "ppo_kl",
];
// The reward components, and the main metrics of each task and each evaluation set.
const MAIN_METRIC_PATTERN = /^(tasks\/[^/]+\/)?rewards\/|^(tasks|eval)\/[^/]+\/(reward\/mean|pass@1|loss|accuracy)$/;
// With more runs, a tooltip for each would not fit in a chart.
const MAX_RUNS_PER_TOOLTIP = 4;
const metricNames = [...new Set([...MAIN_METRICS, ...runs.flatMap((run) => Object.keys(run.curves))])];

// Returns the exponential moving average, with bias correction. A value's weight decays with each point of the run's
// densest curve, so a metric that is logged rarely does not lag.
function smoothCurve({ x, y }, run, decay) {
  const stepsPerPoint = Math.max(run.steps / Math.max(...Object.values(run.curves).map((curve) => curve.x.length)), 1);
  let weightedSum = 0;
  let totalWeight = 0;
  return y.map((value, index) => {
    const weight = index ? decay ** (Math.abs(x[index] - x[index - 1]) / stepsPerPoint) : 0;
    weightedSum = weight * weightedSum + value;
    totalWeight = weight * totalWeight + 1;
    return weightedSum / totalWeight;
  });
}

// Returns the raw line, which is faint if a smoothed line follows it. Evaluations are never smoothed.
function buildTraces(run, metric) {
  const curve = run.curves[metric];
  const decay = metric.startsWith("eval/") ? 0 : Number(byId("smoothing").value);
  const trace = {
    ...curve,
    meta: runs.indexOf(run),
    name: escapeLabel(run.name),
    line: { ...getLineStyle(run), width: 1.6 },
    mode: curve.x.length < 12 ? "lines+markers" : "lines",
    hovertemplate: "step %{x}: %{y:.4~g}",
  };
  if (!decay) return [trace];
  const hovertemplate = "step %{x}: %{customdata:.4~g} (smoothed %{y:.4~g})";
  return [
    { ...trace, opacity: 0.25, hovertemplate: undefined, hoverinfo: "skip" },
    { ...trace, y: smoothCurve(curve, run, decay), customdata: curve.y, mode: "lines", hovertemplate },
  ];
}

function hasFinding(run, metric) {
  return run.findings.some((finding) => finding.metric === metric);
}

// Returns an array with the chart's node, which is empty if no selected run has the metric.
function renderChart(metric) {
  const metricRuns = getSelectedRuns().filter((run) => Object.hasOwn(run.curves, metric));
  if (!metricRuns.length) return [];
  const plotNode = createElement("div", "");
  plotWhenVisible(plotNode, metricRuns.flatMap((run) => buildTraces(run, metric)), {
    xaxis: metricRuns.every((run) => run.steps < 8) ? { dtick: 1 } : {},
    yaxis: { exponentformat: "e" },
    hovermode: metricRuns.length > MAX_RUNS_PER_TOOLTIP ? "closest" : "x",
  });
  const className = metricRuns.some((run) => hasFinding(run, metric)) ? "chart flagged" : "chart";
  return [createElement("div", className, createElement("h3", "", metric), plotNode)];
}

function isMainMetric(metric) {
  return MAIN_METRICS.includes(metric) || MAIN_METRIC_PATTERN.test(metric) || runs.some((run) => hasFinding(run, metric));
}

function drawCurves() {
  const query = byId("metric").value.toLowerCase();
  const matchingMetrics = metricNames.filter((metric) => metric.toLowerCase().includes(query));
  const mainMetrics = matchingMetrics.filter((metric) =>
    isMainMetric(metric) && getSelectedRuns().some((run) => Object.hasOwn(run.curves, metric)));
  const showsAll = query || byId("all").checked || !mainMetrics.length;
  document.querySelectorAll(".chart > div").forEach(removePlot);
  byId("charts").replaceChildren(...(showsAll ? matchingMetrics : mainMetrics).flatMap(renderChart));
}

// Fades the lines of all other runs, or of none if `runIndex` is null.
function emphasizeRun(runIndex) {
  for (const line of document.querySelectorAll(".chart .trace")) {
    const [{ trace }] = line.__data__;
    line.classList.toggle("faded", runIndex !== null && trace.meta !== runIndex);
  }
}

runCheckboxes.forEach((checkbox, index) => {
  checkbox.parentElement.addEventListener("pointerenter", () => emphasizeRun(checkbox.checked ? index : null));
  checkbox.parentElement.addEventListener("pointerleave", () => emphasizeRun(null));
});
for (const id of ["run-legend", "smoothing", "all"]) byId(id).addEventListener("change", drawCurves);
byId("metric").addEventListener("input", drawCurves);
drawCurves();
