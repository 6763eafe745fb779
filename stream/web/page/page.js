// The entry point: polls the status, and synchronises the cards with the selection in the URL.
import { getSelectionState, navigateTo } from "./address.js";
import { fetchJson, pollWhileVisible } from "./api.js";
import { $, setText } from "./dom.js";
import { showFailure, showHealth } from "./health.js";
import { showMap } from "./map-card.js";
import { showSurprises } from "./surprises-card.js";
import { Tiles } from "./tiles.js";
import { onPageChange, showNeighbours, showRecommended, showSimilar } from "./vertex-card.js";

const STATUS_TIMEOUT_MS = 5000;
const tiles = new Tiles($("tiles"), $("tile"));
let served = null; // the served space's id, models and hasGraph flag, or null if there is none
let requests = new AbortController();

async function showStatus() {
  const before = JSON.stringify(served);
  try {
    const status = await fetchJson("status", {}, null, STATUS_TIMEOUT_MS);
    const { space_id: space, models, figures, problems } = status;
    const isServing = space && figures.role !== "standby";
    served = !isServing ? null : { space, models: Object.keys(models), hasGraph: figures.role !== "replica" };
    showHealth(tiles.recordStatus(status), problems);
    setText($("space"), space ? `${figures.role} of space ${space}` : figures.role);
  } catch (error) {
    served = null;
    tiles.clearHistory();
    showFailure(error);
  }
  if (JSON.stringify(served) !== before) {
    // A restarting daemon reports no models, so the menu keeps its previous options.
    if (served) $("model").replaceChildren(...served.models.map((name) => new Option(name)));
    restartCards();
  }
  tiles.renderValues($("model").value);
}

// Aborts pending requests, so that no stale response is shown, and restarts polling.
function restartCards() {
  requests.abort();
  requests = new AbortController();
  const { id, model, prefix } = getSelectionState();
  $("hint").hidden = Boolean(id);
  $("results").hidden = !id;
  document.body.classList.toggle("waiting", !served);
  if (!served) return;
  $("model").value = served.models.includes(model) ? model : served.models[0];
  const view = { ...served, id, prefix, model: $("model").value, signal: requests.signal };
  tiles.renderValues(view.model);
  $("results").ariaBusy = true;
  pollWhileVisible(1500, () => showCards(view), view.signal);
}

async function showCards(view) {
  const [similar] = view.id ? await Promise.all([showSimilar(view), showRecommended(view), showNeighbours(view)]) : [];
  $("results").ariaBusy = false;
  await Promise.all([showMap(view, similar), showSurprises(view)]);
}

function applyUrlSelection() {
  const { id, prefix } = getSelectionState();
  $("id").value = id;
  $("prefix").value = prefix;
  restartCards();
}

$("search").onsubmit = (event) => {
  event.preventDefault();
  navigateTo({ id: $("id").value, prefix: $("prefix").value, model: $("model").value || getSelectionState().model });
};
$("model").onchange = () => navigateTo({ model: $("model").value });
$("explain").onclick = () => ($("explain").ariaExpanded = $("tiles").classList.toggle("explained"));
onPageChange(restartCards);
addEventListener("hashchange", applyUrlSelection);
applyUrlSelection();
pollWhileVisible(1000, showStatus);
