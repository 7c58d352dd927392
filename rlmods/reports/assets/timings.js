// The charts of the time in each phase of a step.
const PHASES = Object.keys(runs[0].timings.seconds);

function buildPhaseTraces(getTrace) {
  return PHASES.map((phase, index) => ({ name: phase, marker: { color: COLOURS[index] }, ...getTrace(phase, index) }));
}

function buildAxis(title) {
  return { title: { text: title }, automargin: true };
}

function drawTimeByRun() {
  const selectedRuns = getSelectedRuns();
  const bars = buildPhaseTraces((phase) => ({
    type: "bar",
    orientation: "h",
    x: selectedRuns.map((run) => run.timings.mean_seconds[phase]),
    y: selectedRuns.map((run) => escapeLabel(run.name)),
  }));
  plotWhenVisible(byId("time-by-run"), bars, {
    showlegend: true,
    legend: { orientation: "h", y: 1, yanchor: "bottom", traceorder: "normal" },
    barmode: "stack",
    hovermode: "y unified",
    xaxis: buildAxis("mean seconds per step"),
    yaxis: { type: "category", automargin: true, autorange: "reversed" },
  });
}

function drawTimeByStep() {
  const { timings } = getRun(byId("timed-run").value);
  const areas = buildPhaseTraces((phase, index) => ({
    x: timings.steps,
    y: timings.seconds[phase],
    mode: "lines",
    line: { width: 0 },
    stackgroup: "time",
    fillcolor: COLOURS[index],
  }));
  plotWhenVisible(byId("time-by-step"), areas, {
    hovermode: "x unified",
    xaxis: buildAxis("step"),
    yaxis: buildAxis("seconds"),
  });
}

byId("time-by-run").style.height = `${Math.max(220, 110 + 18 * runs.length)}px`;
byId("run-legend").addEventListener("change", drawTimeByRun);
byId("timed-run").addEventListener("change", drawTimeByStep);
drawTimeByRun();
drawTimeByStep();
