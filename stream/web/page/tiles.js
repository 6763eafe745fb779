// The statistics tiles, each with a description and a two-minute sparkline.
import { formatCount, formatQuantity, formatDuration } from "./format.js";

const HISTORY_LENGTH = 120; // samples, one per second
const RATE_WINDOW = 5;

const TILES = [
  {
    name: "Vertices",
    getValue: (statistics) => statistics.vertices,
    format: formatCount,
    getNote: (statistics) => formatQuantity(statistics.edges, "edge", "edges"),
    description: "The size of the graph now.",
  },
  {
    name: "Events a second",
    getValue: (statistics) => statistics.eventRate,
    format: formatCount,
    getNote: (statistics) => formatQuantity(statistics.rejected, "rejected in all", "rejected in all"),
    description: "Edges added or removed, and erases. On a replica, records of the change feed. A rejected record could not be read as an edge.",
  },
  {
    name: "Walks a second",
    getValue: (statistics) => statistics.walkRate,
    format: formatCount,
    getNote: (statistics) => formatQuantity(statistics.pending_vertices, "vertex to train", "vertices to train"),
    description: "Random walks that DeepWalk trains on. A vertex waits for training after its edges change.",
  },
  {
    name: "Lag",
    getValue: (statistics) => statistics.lag,
    format: formatCount,
    getNote: () => "records not yet read",
    description: "Records that wait in Kafka. If this keeps growing, they arrive faster than they are learned.",
  },
  {
    name: "Freshness",
    getValue: (statistics) => statistics.freshness_seconds,
    format: formatDuration,
    getNote: () => "from read to trained",
    description: "How long recent edges waited between being read and being in the vectors. Lower is better.",
  },
  {
    name: "Live AUC",
    getValue: (statistics, model) => statistics.link_auc[model],
    format: (n) => n.toFixed(3),
    getNote: () => "0.5 is chance",
    description: "How often this model scores a new edge, before learning it, above a false edge to an equally popular vertex. 1 is always.",
  },
  {
    name: "Live recall@20",
    getValue: (statistics) => statistics.recommend_recall.ranker,
    format: (n) => n.toFixed(3),
    getNote: ({ recommend_recall: { popularity } }) => (popularity == null ? "" : `popularity: ${popularity.toFixed(3)}`),
    description: "How often a new edge's target was among 20 recommendations made just before it. They are worth using if this beats a list of what is popular.",
  },
];

export class Tiles {
  #history = [];

  constructor(parent, template) {
    this.nodes = TILES.map(({ name, description }) => {
      const node = parent.appendChild(template.content.firstElementChild.cloneNode(true));
      node.querySelector("h2").textContent = name;
      node.querySelector(".meaning").textContent = node.title = description;
      return node;
    });
  }

  // Appends a status to the history, and returns its statistics with event and walk rates.
  recordStatus({ figures, as_of }) {
    const earlier = this.#history.slice(-RATE_WINDOW)[0];
    const computeRate = (key) =>
      earlier?.[key] == null || figures[key] == null
        ? null
        : Math.max(0, (figures[key] - earlier[key]) / (as_of - earlier.as_of));
    const now = { ...figures, as_of, eventRate: computeRate("events"), walkRate: computeRate("walks") };
    this.#history = [...this.#history.slice(1 - HISTORY_LENGTH), now];
    return now;
  }

  clearHistory() {
    this.#history = [];
  }

  renderValues(model) {
    const now = this.#history.at(-1);
    TILES.forEach(({ getValue, format, getNote }, index) => {
      const node = this.nodes[index];
      const latest = now && getValue(now, model);
      node.querySelector("strong").textContent = latest == null ? "–" : format(latest);
      node.querySelector("small").textContent = now ? getNote(now) : "";
      const values = this.#history.map((statistics) => getValue(statistics, model)).filter((v) => v != null);
      const top = Math.max(...values) || 1;
      const line = values.map((v, i) => `${(100 * i) / (values.length - 1 || 1)},${23 - (21 * v) / top}`);
      node.querySelector("polyline").setAttribute("points", line.join(" "));
      node.querySelector("polygon").setAttribute("points", line.length > 1 ? `0,24 ${line.join(" ")} 100,24` : "");
    });
  }
}
