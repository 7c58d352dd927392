// Draws a chart once it scrolls into view, so that the page opens quickly.
const DEFAULT_LAYOUT = {
  margin: { l: 56, r: 8, t: 6, b: 24 },
  font: { size: 11 },
  showlegend: false,
  hoverlabel: { namelength: -1 },
};
const pendingPlots = new WeakMap();
const observer = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    observer.unobserve(target);
    setTimeout(drawPlot, 0, target); // The browser can paint and handle input between two charts.
  }
}, { rootMargin: "100px" });

// Printing does not scroll, so it would leave the charts below the viewport empty.
addEventListener("beforeprint", () => document.querySelectorAll("[data-undrawn]").forEach(drawPlot));

function drawPlot(node) {
  if (!node.isConnected) return;
  delete node.dataset.undrawn;
  const { traces, layout } = pendingPlots.get(node);
  Plotly.react(node, traces, { ...DEFAULT_LAYOUT, ...layout }, { displayModeBar: false, responsive: true });
}

function plotWhenVisible(node, traces, layout) {
  pendingPlots.set(node, { traces, layout });
  node.dataset.undrawn = "";
  observer.observe(node);
}

function removePlot(node) {
  observer.unobserve(node);
  delete node.dataset.undrawn;
  Plotly.purge(node);
}

// Plotly interprets HTML tags in labels.
function escapeLabel(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
}
