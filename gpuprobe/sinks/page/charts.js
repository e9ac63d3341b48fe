const COLOURS = ["#3b82d6", "#e8873a", "#2fa37a", "#d4566b", "#9270d6", "#b59a2e", "#3aa9c0", "#c873b4", "#8a94a0", "#7aa843"];
const MAX_LABEL = 40;
const LETTER_PX = 6.4;
const dark = matchMedia("(prefers-color-scheme: dark)");

// Plotly reads a subset of HTML in its labels.
const literal = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const label = (value) => (typeof value === "string" ? literal(value) : value);
// Paths and stack frames differ at their ends, so the middle is what goes.
const brief = (text, limit) => (text.length > limit ? `${text.slice(0, limit >> 1)}\u2026${text.slice(1 - Math.ceil(limit / 2))}` : text);
const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

async function loadPlotly() {
  const packed = atob(document.getElementById("plotly").textContent);
  const bytes = new Uint8Array(packed.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = packed.charCodeAt(i);
  const unpacked = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  add(document.head, "script", "", await new Response(unpacked).text());
}

// Long names are easier to read beside bars than under them.
function isSideways(chart) {
  const names = [...new Set(chart.series.flatMap((series) => series.x))];
  return chart.kind === "bar" && names.length <= 24 && names.some((x) => String(x).length > 12);
}

function flameTrace({ frames }, width) {
  const hue = (name) => [...name].reduce((sum, c) => (sum * 31 + c.codePointAt(0)) % 45, 0);
  const total = frames.reduce((sum, [, parent, value]) => sum + (parent < 0 ? value : 0), 0);
  // Plotly wants each frame's own share, and adds its children's.
  const own = frames.map(([, , value]) => value);
  for (const [, parent, value] of frames) if (parent >= 0) own[parent] -= value;
  // Plotly hides a label that does not fit. A narrow frame keeps its name for when it is zoomed.
  const fitted = (name, value) => {
    const room = Math.floor(((value / total) * width - 12) / LETTER_PX);
    return literal(brief(name, room >= 8 ? room : 60));
  };
  return {
    type: "icicle",
    ids: ["-1", ...frames.map((_, index) => String(index))],
    parents: ["", ...frames.map(([, parent]) => String(parent))],
    labels: ["all", ...frames.map(([name]) => literal(name))],
    text: ["all", ...frames.map(([name, , value]) => fitted(name, value))],
    textinfo: "text",
    values: [0, ...own.map((value) => Math.max(0, value))],
    customdata: [total, ...frames.map(([, , value]) => value)],
    branchvalues: "remainder",
    maxdepth: 24,
    tiling: { orientation: "v", flip: "y" },
    pathbar: { side: "bottom" },
    leaf: { opacity: 1 },
    marker: {
      colors: ["#c9ced4", ...frames.map(([name]) => `hsl(${8 + hue(name)}, 80%, 68%)`)],
      line: { color: theme("--card"), width: 0.5 },
    },
    textfont: { color: "#1c2128", size: 11 },
    textposition: "middle left",
    hovertemplate: "%{label}<br>%{customdata:,.4~r} (%{percentRoot:.1%})<extra></extra>",
  };
}

function traces(chart, width) {
  if (chart.kind === "flame") return [flameTrace(chart, width)];
  if (chart.kind === "heatmap") {
    return [{
      type: "heatmap",
      x: chart.series[0].x.map(literal),
      y: chart.series.map((row) => literal(row.name)),
      z: chart.series.map((row) => row.y),
      colorscale: [[0, dark.matches ? "#1d2a3a" : "#eef4fb"], [1, dark.matches ? "#79b8ff" : "#14539e"]],
      colorbar: { thickness: 12, outlinewidth: 0 },
      hoverongaps: false,
      hovertemplate: "%{y}, %{x}: %{z:,}<extra></extra>",
    }];
  }
  const [along, across] = isSideways(chart) ? ["y", "x"] : ["x", "y"];
  return chart.series.map((series) => ({
    name: literal(brief(series.name, 60)),
    [along]: series.x.map(label),
    [across]: series.y,
    orientation: along === "y" ? "h" : "v",
    type: chart.kind === "bar" ? "bar" : "scatter",
    mode: chart.kind === "scatter" ? "markers" : series.x.length <= 40 ? "lines+markers" : "lines",
    stackgroup: chart.stacked && chart.kind === "line" ? "all" : undefined,
  }));
}

function axis(title, type) {
  const rule = theme("--rule");
  const ticks = type === "log" ? { minorloglabels: "complete" } : {};
  return { title: { text: literal(title), standoff: 8 }, type, ...ticks, automargin: true, gridcolor: rule, zerolinecolor: rule, exponentformat: "SI" };
}

function layout(chart) {
  const names = [...new Set(chart.series.flatMap((series) => series.x))];
  const named = chart.kind === "heatmap" || names.some((x) => typeof x === "string") || (chart.kind === "bar" && names.length <= 32);
  const xaxis = axis(chart.x_label, named ? "category" : chart.log_x ? "log" : "linear");
  const yaxis = axis(chart.y_label, chart.kind === "heatmap" ? "category" : chart.log_y ? "log" : "linear");
  const long = named ? names.filter((x) => String(x).length > MAX_LABEL) : [];
  xaxis.labelalias = Object.fromEntries(long.map((x) => [literal(x), literal(brief(x, MAX_LABEL))]));
  if (named) xaxis.showgrid = false;
  if (chart.kind === "heatmap") Object.assign(yaxis, { autorange: "reversed", showgrid: false });
  else yaxis.rangemode = "tozero";
  return {
    ...(isSideways(chart) ? { xaxis: yaxis, yaxis: { ...xaxis, autorange: "reversed" } } : { xaxis, yaxis }),
    barmode: chart.stacked ? "relative" : "group",
    colorway: COLOURS,
    showlegend: chart.kind !== "heatmap" && chart.series.length > 1,
    legend: { orientation: "h", y: 1.02, yanchor: "bottom", traceorder: "normal" },
    hoverlabel: { namelength: -1 },
    uniformtext: chart.kind === "flame" ? { minsize: 10, mode: "hide" } : undefined,
    margin: { l: 8, r: 8, t: 24, b: chart.kind === "flame" ? 28 : 8 },
    font: { color: theme("--ink"), family: "system-ui, sans-serif" },
    paper_bgcolor: theme("--card"),
    plot_bgcolor: theme("--card"),
  };
}

function drawCharts() {
  const section = document.getElementById("charts");
  section.hidden = false;
  const loaded = loadPlotly();
  const charts = new Map();
  const options = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]] };
  async function draw(plot) {
    await loaded;
    await Plotly.react(plot, traces(charts.get(plot), plot.clientWidth), layout(charts.get(plot)), options);
    plot.dataset.drawn = "yes";
  }
  // A chart is drawn when it comes near the view, so that a long page opens at once.
  const watcher = new IntersectionObserver((entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      watcher.unobserve(target);
      draw(target);
    }
  }, { rootMargin: "600px" });
  for (const chart of data.charts) {
    const card = add(section, "div", chart.kind === "flame" ? "card wide" : "card");
    add(card, "h3", "", chart.title);
    const plot = add(card, "div", "plot");
    if (chart.note) add(card, "p", "note", chart.note);
    charts.set(plot, chart);
    watcher.observe(plot);
  }
  if (data.moreCharts) add(section, "p", "note", `${data.moreCharts} more charts: see --json.`);
  dark.onchange = () => [...charts.keys()].filter((plot) => plot.dataset.drawn).forEach(draw);
}

if (data.charts.length) drawCharts();
