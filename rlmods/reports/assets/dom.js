// Helpers for all scripts of the page.
const byId = (id) => document.getElementById(id);
const NUMBER_FORMAT = new Intl.NumberFormat("en", {
  maximumSignificantDigits: 4,
  maximumFractionDigits: 0,
  roundingPriority: "morePrecision",
  useGrouping: false,
  signDisplay: "negative",
});

// Strings are inserted only here, as text nodes, so that rollouts cannot inject markup. Empty children are omitted.
function createElement(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  for (const child of children.filter(Boolean)) node.append(child);
  return node;
}

function formatNumber(value) {
  return value === null ? "missing" : NUMBER_FORMAT.format(value);
}

function formatChange(change) {
  return (change > 0 ? "+" : "") + formatNumber(change);
}

// Returns null for no values.
function computeMean(values) {
  return values.length ? values.reduce((sum, value) => sum + value) / values.length : null;
}

// Returns the items sorted by an array of numbers for each, in lexicographic order.
function sortByKeys(items, getKeys) {
  const compareKeys = (a, b) => a.keys.map((key, index) => key - b.keys[index]).find(Boolean) ?? 0;
  return items.map((item) => ({ item, keys: getKeys(item) })).sort(compareKeys).map(({ item }) => item);
}
