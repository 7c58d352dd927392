// Before and after: the completions of one held-out prompt in a run's first and last evaluation, side by side.
const comparisonFilters = byId("comparison-filters").elements;

function renderSetRow(run, set) {
  const counts = [set.improved_count, set.regressed_count, set.unchanged_count];
  const cells = [
    run.name,
    set.name ?? "eval_data",
    `${run.comparison.first_step} → ${run.comparison.last_step}`,
    formatNumber(set.before),
    formatNumber(set.after),
    formatChange(set.after - set.before),
    ...counts.map((count) => count.toLocaleString("en")),
  ];
  return createElement("tr", "", ...cells.map((text) => createElement("td", "", text)));
}

function listPairs({ groups, comparison }) {
  const indexGroups = (step) => new Map(groups
    .filter((group) => group.prefix === "eval" && group.step === step)
    .map((group) => [`${group.prompt_id}/${group.task}`, group]));
  const lastGroups = indexGroups(comparison.last_step);
  return [...indexGroups(comparison.first_step)].filter(([key]) => lastGroups.has(key)).map(([key, before]) => {
    const after = lastGroups.get(key);
    const means = [before, after].map((group) => computeMean(getValidRewards(group.episodes)));
    return { before, after, change: means.includes(null) ? null : Number((means[1] - means[0]).toFixed(9)) };
  });
}

function renderSide(title, group, baseline, showsPrompt) {
  const meanReward = formatNumber(computeMean(getValidRewards(group.episodes)));
  return createElement("div", "side",
    createElement("h3", "", `${title}: step ${group.step}, mean reward ${meanReward}`),
    showsPrompt && renderPrompt(group),
    ...sortByKeys(group.episodes, (episode) => [-getRank(episode)]).map((episode) => renderEpisode(episode, baseline)));
}

function showPair(pair, position) {
  if (!pair) {
    byId("pair-count").textContent = "No prompt matches.";
    byId("pair").replaceChildren();
    return;
  }
  const { before, after, change } = pair;
  const labels = [before.task, `reward change ${formatChange(change)}`].filter(Boolean);
  byId("pair-count").textContent = `Prompt ${position}: ${labels.join(", ")}`;
  // An environment can generate a different prompt from the same row.
  const isPromptShared = JSON.stringify(before.prompt) === JSON.stringify(after.prompt);
  const sides = createElement("div", "sides",
    renderSide("Before", before, null, !isPromptShared),
    renderSide("After", after, computeMean(getValidRewards(before.episodes)), !isPromptShared));
  byId("pair").replaceChildren(...(isPromptShared ? [renderPrompt(before)] : []), sides);
}

function drawComparison() {
  const { run: runSelect, set: setSelect, order } = comparisonFilters;
  const run = getRun(runSelect.value);
  const pairs = listPairs(run);
  const totalCount = run.comparison.sets.reduce((sum, set) =>
    sum + set.improved_count + set.regressed_count + set.unchanged_count, 0);
  byId("pair-sample").textContent = pairs.length < totalCount
    ? `The table covers all ${totalCount.toLocaleString("en")} prompts. A random ${pairs.length} are shown below.`
    : "";
  const matchingPairs = pairs.filter((pair) => !setSelect.value || pair.before.task === setSelect.value);
  pairPager.setItems(sortByKeys(matchingPairs, (pair) => [order.value * pair.change, pair.before.id]));
}

const pairPager = new Pager(byId("pair-pager"), showPair);
byId("sets").append(...runs.flatMap((run) => (run.comparison?.sets ?? []).map((set) => renderSetRow(run, set))));
byId("comparison-filters").addEventListener("input", drawComparison);
drawComparison();
