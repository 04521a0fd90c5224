// The lexicon's search, and the selected label's neighbourhood. Names are inserted only as text nodes.
(() => {
  const MAX_LISTED_LABELS = 200;
  const INITIAL_CANDIDATE_COUNT = 12;
  const MIN_RELATIVE_WEIGHT = 0.05; // of the label's best word; weaker words appear only in the bar chart
  const NODE_GAP = 7;
  const TOP_MARGIN = 42;

  const getElement = (id) => document.getElementById(id);
  // Labels and words are referred to by index. An edge is [target index, weight in thousandths].
  const { labels, sceneCounts, words, labelWords, labelEdges, wordEdges } = JSON.parse(getElement("lexicon").textContent);
  const foldText = (text) => text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase();
  const splitTerms = (text) => foldText(text).split(/[\s_\-./:]+/).filter(Boolean);
  const normalizeText = (text) => splitTerms(text).join("");
  const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
  const getTargets = (edges = []) => edges.map(([target]) => target);
  const [normalizedLabels, normalizedWords] = [labels.map(normalizeText), words.map(normalizeText)];
  let selectedLabel = 0;

  function getLikelyWords(label) {
    const edges = labelWords[label];
    return getTargets(edges.filter(([, weight]) => weight >= MIN_RELATIVE_WEIGHT * edges[0][1]));
  }

  const searchableWords = new Set(labels.flatMap((_, label) => getLikelyWords(label)));

  // Returns `name` as nodes that let a line break after an underscore or a slash.
  const splitName = (name) => name.split(/(?<=[_/])/).flatMap((part) => [part, document.createElement("wbr")]);

  function createElement(tag, properties, ...children) {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  }

  function createSvgElement(tag, attributes) {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    return element;
  }

  // Lower is better: the label itself, then its listed words in order, then one that has every term. -1 is no match.
  function rankMatch(label, query, terms) {
    if (labels[label] === query) return 0;
    if (!terms.length) return labels[label].includes(query) ? 1 : -1;
    const texts = [normalizedLabels[label], ...getLikelyWords(label).map((word) => normalizedWords[word])];
    const equalIndex = texts.indexOf(terms.join(""));
    if (equalIndex >= 0) return 1 + equalIndex;
    const substringIndex = texts.findIndex((text) => terms.every((term) => text.includes(term)));
    return substringIndex >= 0 ? 100 + substringIndex : -1;
  }

  function searchLabels() {
    const query = getElement("search").value.trim();
    const terms = splitTerms(query);
    const ranks = labels.map((_, label) => rankMatch(label, query, terms));
    const matches = [...labels.keys()].filter((label) => ranks[label] >= 0).sort((a, b) => ranks[a] - ranks[b]);
    const rows = matches.slice(0, MAX_LISTED_LABELS).map((label) => {
      const wordList = getLikelyWords(label).map((word) => words[word]).join(", ");
      const properties = { type: "button", value: label, onclick: () => selectLabel(label) };
      return createElement("button", properties, createElement("b", {}, ...splitName(labels[label])), createElement("span", {}, wordList));
    });
    getElement("labels").replaceChildren(...rows);
    getElement("labels").scrollTop = 0;
    const suffix = matches.length > MAX_LISTED_LABELS ? `; the first ${MAX_LISTED_LABELS} are listed` : "";
    getElement("match-count").textContent = matches.length ? formatCount(matches.length, "label") + suffix : "Nothing matches";
    getElement("details").hidden = !matches.length;
    if (matches.length) selectLabel(matches[0]);
  }

  function searchWord(word) {
    getElement("search").value = words[word];
    searchLabels();
  }

  function selectLabel(label) {
    selectedLabel = label;
    for (const row of getElement("labels").children) row.ariaCurrent = Number(row.value) === label;
    getElement("selected-label").textContent = labels[label];
    getElement("scene-count").textContent = sceneCounts ? `in ${formatCount(sceneCounts[label], "scene")}` : "";
    const bars = labelWords[label].map(([word, weight]) => {
      const value = sceneCounts ? `${(weight / 10).toFixed(1)}%` : (weight / 1000).toFixed(2);
      const bar = createElement("i", { style: `width: ${Math.max(weight, 0) / 10}%` });
      return createElement("div", { className: "bar" }, createElement("span", {}, words[word]), bar, createElement("small", {}, value));
    });
    if (!bars.length) bars.push(createElement("p", { className: "caption" }, "No word names it."));
    getElement("word-bars").replaceChildren(...bars);
    drawNetwork();
  }

  // Returns [labels, words], top to bottom: the selected label in the middle, and each word near its label's row.
  function orderNodes() {
    const neighbours = getTargets(labelEdges[selectedLabel]);
    const above = neighbours.filter((_, index) => index % 2 === 0).reverse();
    const below = neighbours.filter((_, index) => index % 2 === 1);
    const getBestWords = (nodes) => nodes.flatMap((label) => getTargets(labelWords[label]).slice(0, 1));
    const selectedWords = getLikelyWords(selectedLabel).slice(0, 3);
    const visibleWords = new Set([...selectedWords, ...getBestWords(neighbours)]);
    const relatedWords = getTargets(wordEdges[selectedWords[0]]).filter((word) => !visibleWords.has(word));
    const middle = [...relatedWords.slice(0, 1), ...selectedWords, ...relatedWords.slice(1, 2)];
    const getOuterWords = (nodes) => getBestWords(nodes).filter((word) => !selectedWords.includes(word));
    return [[...above, selectedLabel, ...below], [...new Set([...getOuterWords(above), ...middle, ...getOuterWords(below)])]];
  }

  function drawNetwork() {
    const network = getElement("network");
    const [labelNodes, wordNodes] = orderNodes();
    const focusedKey = network.contains(document.activeElement) && document.activeElement.name;
    const width = network.clientWidth;
    const [margin, nodeWidth] = [width * 0.07, width * 0.34];
    const svg = createSvgElement("svg", { "aria-hidden": true });
    const createButtons = (kind, nodes, names, selectedNode, onClick) =>
      nodes.map((node) => {
        const className = node === selectedNode ? `${kind} selected` : kind;
        const disabled = kind === "word" && !searchableWords.has(node);
        const properties = { type: "button", name: `${kind} ${node}`, className, disabled, style: `width: ${nodeWidth}px` };
        return createElement("button", { ...properties, onclick: () => onClick(node) }, ...splitName(names[node]));
      });
    const labelButtons = createButtons("label", labelNodes, labels, selectedLabel, selectLabel);
    const wordButtons = createButtons("word", wordNodes, words, getTargets(labelWords[selectedLabel])[0], searchWord);
    const buttons = [...labelButtons, ...wordButtons];
    network.replaceChildren(svg, ...buttons);
    // Names wrap and are never cut, so the tallest one sets the height of a row.
    const rowHeight = NODE_GAP + Math.max(...buttons.map((button) => button.offsetHeight));
    const rowCount = Math.max(labelNodes.length, wordNodes.length, 5);
    const height = TOP_MARGIN + rowCount * rowHeight + NODE_GAP;
    network.style.height = `${height}px`;

    function getY(nodes, node) {
      const step = rowHeight * Math.min((rowCount - 1) / Math.max(nodes.length - 1, 1), 2);
      return TOP_MARGIN + (rowCount * rowHeight) / 2 + (nodes.indexOf(node) - (nodes.length - 1) / 2) * step;
    }

    function drawEdge(className, [x1, y1], controlX, [x2, y2], weight) {
      const d = `M${x1} ${y1}C${controlX} ${y1} ${controlX} ${y2} ${x2} ${y2}`;
      const strokeWidth = 0.4 + 3.6 * Math.sqrt(Math.max(weight, 0) / 1000);
      svg.append(createSvgElement("path", { class: className, d, "stroke-width": strokeWidth }));
    }

    // `direction` is -1 for the left column and 1 for the right.
    function drawColumn(kind, nodes, nodeButtons, edges, direction) {
      const outerX = direction < 0 ? margin : width - margin;
      const left = Math.min(outerX, outerX - direction * nodeWidth);
      const getStyle = (y) => `left: ${left}px; top: ${y}px; width: ${nodeWidth}px`;
      const panel = { x: direction < 0 ? 0 : left - 8, width: margin + nodeWidth + 8, height, rx: 10 };
      svg.append(createSvgElement("rect", { class: kind, ...panel }));
      network.append(createElement("b", { className: kind, style: getStyle(20) }, `${kind === "label" ? "Label" : "Word"} graph`));
      const drawnEdges = new Set();
      for (const node of nodes) {
        const y = getY(nodes, node);
        for (const [target, weight] of edges[node] ?? []) {
          if (!nodes.includes(target) || drawnEdges.has(`${target} ${node}`)) continue;
          drawnEdges.add(`${node} ${target}`);
          const targetY = getY(nodes, target);
          const controlX = outerX + direction * margin * 1.2 * Math.sqrt(Math.abs(targetY - y) / (rowCount * rowHeight));
          drawEdge(kind, [outerX, y], controlX, [outerX, targetY], weight);
        }
        nodeButtons[nodes.indexOf(node)].style = getStyle(y);
      }
    }

    drawColumn("label", labelNodes, labelButtons, labelEdges, -1);
    drawColumn("word", wordNodes, wordButtons, wordEdges, 1);
    if (focusedKey) (buttons.find((button) => button.name === focusedKey) ?? network.querySelector(".label.selected")).focus();
    for (const label of labelNodes) {
      const isSelected = label === selectedLabel;
      for (const [word, weight] of isSelected ? labelWords[label] : labelWords[label].slice(0, 1)) {
        if (!wordNodes.includes(word)) continue;
        const start = [margin + nodeWidth, getY(labelNodes, label)];
        const end = [width - margin - nodeWidth, getY(wordNodes, word)];
        drawEdge(isSelected ? "selected" : "", start, width / 2, end, weight);
      }
    }
  }

  getElement("search").oninput = searchLabels;
  addEventListener("resize", drawNetwork);
  addEventListener("load", drawNetwork);
  searchLabels();
  // Select the frequent label with the strongest word, because the most frequent often has no specific word.
  const bestWeights = labelWords.slice(0, INITIAL_CANDIDATE_COUNT).map((edges) => edges[0]?.[1] ?? 0);
  selectLabel(Math.max(bestWeights.indexOf(Math.max(...bestWeights)), 0));
})();
