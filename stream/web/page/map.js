// Draws the vertices, and animates each point to its latest position.
const ANIMATION_MS = 1200;
const MARGIN = 24;
const reducedMotion = matchMedia("(prefers-reduced-motion: reduce)");

export class VertexMap {
  selectedId = null;
  highlightedId = null; // the vertex under the cursor, which is not animated so that it can be clicked
  onDraw = () => {};
  #points = new Map();
  #similar = new Set();
  #frame = 0;
  #bounds = null;

  constructor(canvas) {
    this.canvas = canvas;
    new ResizeObserver(() => this.#drawPoints()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#drawPoints());
  }

  // Takes [id, x, y] for each vertex.
  setPoints(points) {
    const scalePoint = this.#createScale(points);
    const entries = points.map(([id, x, y]) => {
      const to = scalePoint(x, y);
      const from = this.#points.get(id)?.now ?? to;
      return [id, { from, to, now: from }];
    });
    this.#points = new Map(entries);
    if (!this.#points.has(this.highlightedId)) this.highlightedId = null;
    this.#drawPoints();
    cancelAnimationFrame(this.#frame);
    if (entries.some(([, { from, to }]) => String(from) !== String(to))) this.#animatePoints(performance.now());
  }

  setSelection(selectedId, similar) {
    this.selectedId = selectedId;
    this.#similar = new Set(similar);
    this.#drawPoints();
  }

  setHighlighted(id) {
    if (id === this.highlightedId) return;
    // End the released point's animation, or it would jump to the current interpolated position.
    const released = this.#points.get(this.highlightedId);
    if (released) released.from = released.to = released.now;
    this.highlightedId = id;
    this.#drawPoints();
  }

  // Returns the current pixel position of each vertex, keyed by id.
  getPixelPositions() {
    const { clientWidth: width, clientHeight: height } = this.canvas;
    const toPixel = ([x, y]) => [MARGIN + x * (width - 2 * MARGIN), MARGIN + y * (height - 2 * MARGIN)];
    return new Map([...this.#points].map(([id, { now }]) => [id, toPixel(now)]));
  }

  // Returns a mapping to the unit square. The bounds change only when they no longer fit `points`.
  #createScale(points) {
    const extent = [1, 2].map((axis) => {
      const values = points.map((point) => point[axis]);
      return [Math.min(...values), Math.max(...values)];
    });
    const isWithinBounds = ([low, high], axis) => {
      const [from, to] = this.#bounds[axis];
      return low >= from && high <= to && high - low > 0.75 * (to - from);
    };
    if (!points.length) this.#bounds = null;
    else if (!this.#bounds || !extent.every(isWithinBounds)) {
      this.#bounds = extent.map(([low, high]) => {
        const padding = 0.04 * (high - low) || 1;
        return [low - padding, high + padding];
      });
    }
    return (...position) => this.#bounds.map(([from, to], axis) => (position[axis] - from) / (to - from));
  }

  #animatePoints(startTime) {
    this.#frame = requestAnimationFrame(() => {
      const progress = reducedMotion.matches ? 1 : Math.min((performance.now() - startTime) / ANIMATION_MS, 1);
      const eased = progress * progress * (3 - 2 * progress);
      for (const [id, point] of this.#points) {
        const { from, to } = point;
        if (id === this.highlightedId) continue;
        point.now = progress === 1 ? to : from.map((start, axis) => start + (to[axis] - start) * eased);
      }
      this.#drawPoints();
      if (progress < 1) this.#animatePoints(startTime);
    });
  }

  #drawPoints() {
    const { canvas } = this;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    const positions = this.getPixelPositions();
    const traceCircle = (id, radius) => {
      context.beginPath();
      context.arc(...positions.get(id), radius, 0, 2 * Math.PI);
    };
    for (const [id, { now }] of this.#points) {
      // Colour is a function of position, so each cluster has one colour.
      const [a, b] = now.map((value) => 0.42 * (value - 0.5));
      context.fillStyle = `oklab(0.7 ${a} ${b} / 0.85)`;
      traceCircle(id, 3.4);
      context.fill();
    }
    const { color, accentColor } = getComputedStyle(canvas);
    const drawRing = (id, radius, width, colour) => {
      if (!positions.has(id)) return;
      Object.assign(context, { lineWidth: width, strokeStyle: colour });
      traceCircle(id, radius);
      context.stroke();
    };
    for (const id of this.#similar) drawRing(id, 5.5, 1.2, color);
    drawRing(this.selectedId, 10, 3, color);
    drawRing(this.highlightedId, 7, 2, accentColor);
    this.onDraw();
  }
}
