// Draws every figure in the theme's colors, and redraws it when the theme changes.
(() => {
  const CONFIG = { displayModeBar: false, responsive: true, showTips: false };
  const root = document.documentElement;
  const darkModeQuery = matchMedia("(prefers-color-scheme: dark)");
  const touchQuery = matchMedia("(pointer: coarse)");
  const getCssVariable = (name) => getComputedStyle(root).getPropertyValue(name).trim();

  // Plotly does not support CSS variables, so those in color attributes are replaced by their values.
  function resolveColors(value, key = "") {
    if (Array.isArray(value)) return value.map((item) => resolveColors(item, key));
    if (value && typeof value === "object") {
      return Object.fromEntries(Object.entries(value).map(([name, item]) => [name, resolveColors(item, name)]));
    }
    const match = key.includes("color") && /^var\((--[\w-]+)\)$/.exec(value);
    return match ? getCssVariable(match[1]) : value;
  }

  function buildTemplate() {
    const lineColors = { gridcolor: "var(--line)", linecolor: "var(--line)" };
    const axis = { ...lineColors, zeroline: false, automargin: true, fixedrange: true, ticklabelstandoff: 4, title: { standoff: 10 } };
    return {
      layout: {
        font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "var(--muted)" },
        title: { font: { size: 14, color: "var(--text)" }, x: 0, automargin: true },
        paper_bgcolor: "var(--card)",
        plot_bgcolor: "var(--card)",
        colorway: [...Array(12).keys()].map((index) => `var(--series-${index})`),
        margin: { l: 8, r: 12, t: 28, b: 8 },
        xaxis: axis,
        yaxis: axis,
        polar: { bgcolor: "var(--card)", angularaxis: lineColors, radialaxis: lineColors },
        legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" },
        hoverlabel: { bgcolor: "var(--card)", bordercolor: "var(--muted)", font: { color: "var(--text)" } },
      },
    };
  }

  // Shows each point's name unless it overlaps a visible name. Later traces have priority, as they are on top.
  function hideOverlappingText(plot) {
    const { xaxis, yaxis, margin } = plot.layout;
    const normalize = (value, [min, max]) => (value - min) / (max - min);
    const [width, height] = [plot.clientWidth, plot.clientHeight - margin.t];
    const visibleBoxes = [];
    for (const trace of plot.data.toReversed()) {
      trace.text = trace.hovertext?.map((name, index) => {
        const x = normalize(trace.x[index], xaxis.range) * width;
        const y = normalize(trace.y[index], yaxis.range) * height + (trace.textposition.includes("top") ? 11 : -11);
        const halfWidth = 3 + 3.2 * name.replace(/[\u2e80-\uffff]/g, "ab").length; // CJK is double width
        const overlaps = (box) => Math.abs(box.x - x) < box.halfWidth + halfWidth && Math.abs(box.y - y) < 13;
        // A space, because plotly permanently removes an empty text.
        if (x < halfWidth || x > width - halfWidth || visibleBoxes.some(overlaps)) return " ";
        visibleBoxes.push({ x, y, halfWidth });
        return name;
      });
    }
    return Plotly.redraw(plot);
  }

  // Scales the map's ranges by a button's value, or restores them for 0. A touch drag pans only a zoomed map.
  function connectZoomButtons(figure, fullRange) {
    const plot = figure.querySelector(".plot");
    for (const button of figure.previousElementSibling.querySelectorAll("button")) {
      const scale = Number(button.value);
      const scaleRange = ([min, max]) => [-1, 1].map((sign) => (min + max + sign * scale * (max - min)) / 2);
      button.onclick = () => {
        const update = touchQuery.matches ? { dragmode: scale ? "pan" : false } : {};
        for (const axis of ["xaxis", "yaxis"]) update[`${axis}.range`] = scale ? scaleRange(plot.layout[axis].range) : [...fullRange];
        Plotly.relayout(plot, update);
      };
    }
  }

  function markOverflow(scroller) {
    // A plot counts by its own width, because plotly resizes its content only after a delay.
    const contentWidth = scroller.querySelector(".plot")?.offsetWidth ?? scroller.scrollWidth;
    const hiddenWidth = contentWidth - scroller.clientWidth;
    scroller.toggleAttribute("data-overflows", hiddenWidth > 1);
    scroller.toggleAttribute("data-more", hiddenWidth - scroller.scrollLeft > 1);
  }

  async function drawFigure(figure) {
    const plot = figure.querySelector(".plot");
    const spec = JSON.parse(figure.querySelector("script").textContent);
    const { height = 360, ...layout } = spec.layout;
    if (touchQuery.matches) layout.dragmode = false; // a touch drag must scroll the page
    Object.assign(plot.style, { height: `${height}px`, minWidth: `${spec.minWidth ?? 0}px` });
    await Plotly.newPlot(plot, resolveColors(spec.data), resolveColors({ ...layout, template: buildTemplate() }), CONFIG);
    markOverflow(figure);
    if (!spec.isMap) return;
    connectZoomButtons(figure, layout.xaxis.range);
    plot.on("plotly_relayout", () => hideOverlappingText(plot));
    await hideOverlappingText(plot);
  }

  async function applyTheme(isDark) {
    root.dataset.theme = isDark ? "dark" : "light";
    root.ariaBusy = true;
    await Promise.all([...document.querySelectorAll("figure")].map(drawFigure));
    root.ariaBusy = false;
  }

  document.getElementById("theme").onclick = () => applyTheme(root.dataset.theme !== "dark");
  darkModeQuery.onchange = () => applyTheme(darkModeQuery.matches);
  for (const details of document.querySelectorAll("details")) {
    details.ontoggle = () => details.querySelectorAll("figure").forEach(drawFigure);
  }
  // The next frame, because the hint changes the scroller's size.
  const observer = new ResizeObserver(() => requestAnimationFrame(() => scrollers.forEach(markOverflow)));
  const scrollers = document.querySelectorAll(".scroller");
  for (const scroller of scrollers) {
    observer.observe(scroller);
    scroller.onscroll = () => markOverflow(scroller);
  }
  applyTheme(darkModeQuery.matches);
})();
