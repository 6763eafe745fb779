// Highlights a map vertex by mouse or keyboard, and shows its id in the tooltip.
// A click or Enter selects the tooltip's vertex, without repeating the hit test.
import { setText } from "./dom.js";

const HIT_RADIUS = 14; // maximum distance in pixels from the mouse to a point
const JITTER_TOLERANCE = 4; // mouse movement in pixels that does not change the highlighted vertex
const TOOLTIP_OFFSET = 12; // pixels between a point and its tooltip
const LARGE_STEP = 80; // step in pixels for Shift and an arrow key
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const getDistance = ([x, y], [u, v]) => Math.hypot(x - u, y - v);

export function addCursor(map, tooltip, selectVertex) {
  const { canvas } = map;
  let mousePosition = null; // the mouse position at the last hit test

  function setHighlighted(id) {
    map.setHighlighted(id);
    canvas.style.cursor = id === null ? "" : "pointer";
  }

  // Returns the vertex whose pixel position has the lowest finite `cost`, or null.
  function findLowestCost(cost) {
    let [bestId, minCost] = [null, Infinity];
    for (const [id, pixel] of map.getPixelPositions()) {
      const value = cost(pixel);
      if (value < minCost) [bestId, minCost] = [id, value];
    }
    return bestId;
  }

  function findInitialVertex() {
    const centre = [canvas.clientWidth / 2, canvas.clientHeight / 2];
    return map.getPixelPositions().has(map.selectedId) ? map.selectedId : findLowestCost((pixel) => getDistance(pixel, centre));
  }

  function findNextVertex([dx, dy], stepSize) {
    const from = map.getPixelPositions().get(map.highlightedId);
    return findLowestCost(([x, y]) => {
      const along = (x - from[0]) * dx + (y - from[1]) * dy;
      const across = Math.abs((x - from[0]) * dy - (y - from[1]) * dx);
      return along > 0 ? Math.abs(along - stepSize) + 2 * across : Infinity;
    });
  }

  map.onDraw = () => {
    tooltip.hidden = map.highlightedId === null;
    if (tooltip.hidden) return;
    setText(tooltip, map.highlightedId);
    // The tooltip is right of and below the point if it fits, and otherwise on the opposite side.
    const getTooltipOffset = (position, size, available) => {
      const after = position + TOOLTIP_OFFSET;
      return Math.max(0, after + size <= available ? after : position - TOOLTIP_OFFSET - size);
    };
    const [x, y] = map.getPixelPositions().get(map.highlightedId);
    tooltip.style.left = `${getTooltipOffset(x, tooltip.offsetWidth, canvas.clientWidth)}px`;
    tooltip.style.top = `${getTooltipOffset(y, tooltip.offsetHeight, canvas.clientHeight)}px`;
  };
  canvas.onmousemove = ({ offsetX, offsetY }) => {
    const position = [offsetX, offsetY];
    if (map.highlightedId !== null && mousePosition && getDistance(position, mousePosition) <= JITTER_TOLERANCE) return;
    mousePosition = position;
    setHighlighted(findLowestCost((pixel) => (getDistance(pixel, position) <= HIT_RADIUS ? getDistance(pixel, position) : Infinity)));
  };
  canvas.onmouseleave = canvas.onblur = () => setHighlighted(null);
  canvas.onclick = () => map.highlightedId !== null && selectVertex(map.highlightedId);
  canvas.onfocus = () => canvas.matches(":focus-visible") && setHighlighted(findInitialVertex());
  canvas.onkeydown = (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey) return; // Alt+Left is the browser's Back
    const arrow = ARROWS[event.key];
    if (arrow) {
      mousePosition = null;
      setHighlighted(map.highlightedId === null ? findInitialVertex() : (findNextVertex(arrow, event.shiftKey ? LARGE_STEP : 0) ?? map.highlightedId));
    } else if (event.key === "Enter" || event.key === " ") canvas.onclick();
    else if (event.key === "Escape") setHighlighted(null);
    else return;
    event.preventDefault();
  };
}
