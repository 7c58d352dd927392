// The rollout browser: filters and sorts the groups of a run, and displays one group at a time.
const filters = byId("filters").elements;
const LEGENDS = {
  [LOG_PROB_INDEX]: "Darker is less likely, down to a log-prob of −5.",
  [ADVANTAGE_INDEX]: "Green is a positive advantage and red a negative one, up to 2.",
};

// The bounds are inclusive, and an empty input sets none. A value is also in range if it is as the page rounds it.
function isInRange(value, lowInput, highInput) {
  if (!lowInput.value && !highInput.value) return true;
  const isWithinBounds = (number) => !(number < lowInput.valueAsNumber || number > highInput.valueAsNumber);
  return value !== null && (isWithinBounds(value) || isWithinBounds(Number(formatNumber(value))));
}

function matchesFilters(group, episode, pattern) {
  return (!filters.failed.checked || Boolean(episode.failure))
    && isInRange(episode.reward, filters.low, filters.high)
    && (!filters.text.value || matchesMessages(group, episode, pattern) || matchesTokens(episode, pattern));
}

// Returns the messages, or the tokens if they are to be coloured or if only they match the search.
function renderBody(group, episode, pattern) {
  const valueIndex = Number(filters.colour.value);
  const showsTokens = valueIndex || (!matchesMessages(group, episode, pattern) && matchesTokens(episode, pattern));
  return showsTokens && episode.tokens ? [renderTokens(episode.tokens, valueIndex)] : episode.messages.map(renderMessage);
}

function showGroup(group, position) {
  byId("legend").textContent = LEGENDS[filters.colour.value] ?? "";
  if (!group) {
    byId("count").textContent = "No group matches.";
    byId("group").replaceChildren();
    return;
  }
  const labels = [`step ${group.step}`, group.prefix === "eval" && "evaluation", group.task].filter(Boolean);
  byId("count").textContent = `Group ${position}: ${labels.join(", ")}`;
  const pattern = compileQuery(filters.text.value);
  const meanReward = computeMean(getValidRewards(group.episodes));
  const sign = filters.order.value === "worst" ? 1 : -1;
  const getKeys = (episode) => [!matchesFilters(group, episode, pattern), sign * getRank(episode)];
  const episodeNodes = sortByKeys(group.episodes, getKeys).map((episode) => {
    const node = renderEpisode(episode, meanReward, renderBody(group, episode, pattern));
    node.classList.toggle("unmatched", !matchesFilters(group, episode, pattern));
    return node;
  });
  const promptNode = renderPrompt(group);
  byId("group").replaceChildren(promptNode, createElement("div", "episodes", ...episodeNodes));
  highlightMatches([promptNode, ...episodeNodes], filters.text.value);
}

function describeSample({ sampled_row_count: sampledCount, total_row_count: totalCount }) {
  const total = totalCount.toLocaleString("en");
  if (sampledCount < totalCount) {
    return `This is a sample: ${sampledCount.toLocaleString("en")} of ${total} rollouts, as complete groups from `
      + "evenly spaced steps. Filters search the sample only. For other rollouts, run rlmods report with "
      + "steps=FIRST:LAST or a larger size.";
  }
  return totalCount ? `All ${total} rollouts.` : "No rollouts were saved for these steps.";
}

// Sorts by the worst or the best reward of a group's matching episodes, and then by its mean reward.
function sortGroups(groups, pattern) {
  if (!filters.order.value) return groups;
  const sign = filters.order.value === "worst" ? 1 : -1;
  return sortByKeys(groups, (group) => {
    const episodes = group.episodes.filter((episode) => matchesFilters(group, episode, pattern));
    const ranks = episodes.map((episode) => sign * getRank(episode));
    return [Math.min(...ranks), sign * computeMean(getValidRewards(group.episodes))];
  });
}

function applyFilters(event) {
  const run = getRun(filters.run.value);
  const pattern = compileQuery(filters.text.value);
  byId("sample").textContent = describeSample(run);
  const groups = run.groups.filter((group) =>
    isInRange(group.step, filters.first, filters.last)
    && group.prefix.startsWith(filters.split.value)
    && (!filters.task.value || group.task === filters.task.value)
    && (!filters.signal.checked || new Set(getValidRewards(group.episodes)).size > 1)
    && group.episodes.some((episode) => matchesFilters(group, episode, pattern)));
  // In an order by reward, a new filter starts again at the worst or the best group.
  const keepsSelection = event?.target === filters.colour || (event && !filters.order.value);
  groupPager.setItems(sortGroups(groups, pattern), keepsSelection);
}

const groupPager = new Pager(byId("group-pager"), showGroup);
byId("filters").addEventListener("input", applyFilters);
applyFilters();
