// Fetches the map, and highlights the selected vertex and its similar vertices.
import { navigateTo } from "./address.js";
import { fetchJsonOrError } from "./api.js";
import { addCursor } from "./cursor.js";
import { $, setText } from "./dom.js";
import { formatCount } from "./format.js";
import { VertexMap } from "./map.js";

export const map = new VertexMap($("map"));
addCursor(map, $("tip"), (id) => navigateTo({ id, model: $("model").value }));
let currentKey = null; // the space and model that the map currently shows

export async function showMap({ space, model, id, signal }, similar) {
  if (currentKey !== `${space} ${model}`) {
    currentKey = `${space} ${model}`;
    map.setPoints([]);
    setText($("map-note"), "loading");
  }
  map.setSelection(id, similar ?? []);
  // If `similar` is null, `id` was unknown or invalid, and would make this request fail too.
  const marked = similar ? [id, ...similar] : [];
  const [body, error] = await fetchJsonOrError("map", [["model", model], ...marked.map((id) => ["id", id])], signal);
  if (error) return setText($("map-note"), `not updated: ${error.message}`);
  const { points, placed } = body;
  map.setPoints([...points, ...placed]);
  const outside = placed.some(([other]) => other === id) ? ", and the chosen vertex" : "";
  setText($("map-note"), points.length ? `a sample of ${formatCount(points.length)}${outside}` : "no vertex is trained yet");
}
