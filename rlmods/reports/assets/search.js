// Text search in rollouts. Matches are marked as ranges of the existing text nodes, so no markup is built from text.
function compileQuery(query) {
  return new RegExp(RegExp.escape(query), "giu");
}

function getMessageTexts({ reasoning = "", content, calls = [] }) {
  return [reasoning, content, ...calls.flatMap((call) => [call.name, ...call.arguments.flat()])];
}

function matchesMessages(group, episode, pattern) {
  const texts = [...group.prompt, ...episode.messages].flatMap(getMessageTexts);
  return [...texts, ...Object.values(group.info), episode.failure ?? ""].some((text) => text.search(pattern) >= 0);
}

// The tokens also have what the final chat lacks, such as delimiters and the earlier contexts of an agent.
function matchesTokens(episode, pattern) {
  episode.tokenText ??= (episode.tokens ?? []).map(([text]) => text).join("");
  return episode.tokenText.search(pattern) >= 0;
}

// Returns the range of each match in the text of `element`. A match may span several text nodes, such as tokens.
function findMatches(element, pattern) {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  let node = walker.nextNode();
  let nodeOffset = 0;
  const locateOffset = (offset) => {
    while (offset > nodeOffset + node.length) {
      nodeOffset += node.length;
      node = walker.nextNode();
    }
    return [node, offset - nodeOffset];
  };
  return [...element.textContent.matchAll(pattern)].map((match) => {
    const range = new Range();
    range.setStart(...locateOffset(match.index));
    range.setEnd(...locateOffset(match.index + match[0].length));
    return range;
  });
}

// Highlights `query` in each of the scrollable `panels`, and scrolls each to its first match.
function highlightMatches(panels, query) {
  const highlight = new Highlight();
  for (const panel of query ? panels : []) {
    const ranges = [...panel.querySelectorAll(".text")].flatMap((text) => findMatches(text, compileQuery(query)));
    for (const range of ranges) highlight.add(range);
    const offset = ranges.length ? ranges[0].getBoundingClientRect().top - panel.getBoundingClientRect().top : 0;
    if (offset > 0.9 * panel.clientHeight) panel.scrollTop = offset - panel.clientHeight / 2;
  }
  CSS.highlights.set("match", highlight);
}
