// Renders messages, tokens and episodes. The elements of the class "text" are those that a search highlights.
// A token is [text] or [text, log-prob, advantage]. The value of the "colour" control is an index into that array.
const LOG_PROB_INDEX = 1;
const ADVANTAGE_INDEX = 2;
const SATURATION_VALUES = { [LOG_PROB_INDEX]: 5, [ADVANTAGE_INDEX]: 2 };

function getValidRewards(episodes) {
  return episodes.map((episode) => episode.reward).filter((reward) => reward !== null);
}

// A missing reward ranks below all others.
function getRank(episode) {
  return episode.reward ?? -Number.MAX_VALUE;
}

function renderToolCall(call) {
  const argumentNodes = call.arguments.map(([name, text]) => {
    const className = text.includes("\n") ? "argument multiline" : "argument";
    return createElement("div", className, createElement("span", "text dim", name), createElement("code", "text", text));
  });
  return createElement("div", "call", createElement("b", "text", call.name), ...argumentNodes);
}

function renderMessage({ role, content, reasoning, calls = [], image_count: imageCount, name }) {
  const title = [role, name, imageCount && `${imageCount} image(s)`].filter(Boolean).join(" · ");
  const node = createElement("div", "message",
    createElement("span", "role", title),
    reasoning && createElement("div", "reasoning text", reasoning),
    createElement("div", "text", content),
    ...calls.map(renderToolCall));
  node.dataset.role = role;
  return node;
}

function renderPrompt(group) {
  const infoTags = Object.entries(group.info).map(([name, value]) =>
    createElement("span", "tag", `${name}: `, createElement("span", "text", value)));
  return createElement("div", "prompt", ...group.prompt.map(renderMessage), ...infoTags);
}

function getTokenColour(token, valueIndex) {
  const advantageRgb = token[ADVANTAGE_INDEX] > 0 ? "27, 160, 110" : "225, 70, 85";
  const rgb = valueIndex === LOG_PROB_INDEX ? "240, 140, 0" : advantageRgb;
  const opacity = 0.7 * Math.min(1, Math.abs(token[valueIndex]) / SATURATION_VALUES[valueIndex]);
  return `rgba(${rgb}, ${opacity})`;
}

// If `valueIndex` is 0, the tokens are not coloured.
function renderTokens(tokens, valueIndex) {
  const container = createElement("div", "tokens text");
  for (const token of tokens) {
    const isAction = token.length > 1;
    const span = container.appendChild(createElement("span", isAction ? "action" : "context", token[0]));
    if (isAction) span.title = `log-prob ${token[LOG_PROB_INDEX]}, advantage ${token[ADVANTAGE_INDEX]}`;
    if (isAction && valueIndex) span.style.background = getTokenColour(token, valueIndex);
  }
  return container;
}

// The border shows whether the reward is above or below `baseline`. By default the body is the episode's messages.
function renderEpisode(episode, baseline, body = episode.messages.map(renderMessage)) {
  const node = createElement("div", "episode",
    createElement("b", "", `reward ${formatNumber(episode.reward)}`),
    ...Object.entries(episode.components).map(([name, value]) =>
      createElement("span", "tag", `${name} ${formatNumber(value)}`)),
    createElement("span", "tag", `${episode.length} tokens`),
    episode.truncated && createElement("span", "tag warning", "truncated"),
    episode.dropped && createElement("span", "tag", "dropped"),
    episode.failure && createElement("span", "tag warning", "failed"),
    ...body,
    episode.failure && renderMessage({ role: "failure", content: episode.failure }));
  const difference = episode.reward === null || baseline === null ? 0 : episode.reward - baseline;
  node.classList.toggle("above", difference > 1e-9);
  node.classList.toggle("below", difference < -1e-9);
  return node;
}
