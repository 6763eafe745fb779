// Shows the selected vertex's similar vertices, recommendations and neighbours.
import { fetchJsonOrError } from "./api.js";
import { $, updateList, createElement, createListItem, setText, createVertexLink } from "./dom.js";
import { formatCount, formatDuration, createIdShortener } from "./format.js";

const RESULT_COUNT = 10;
const PAGE_SIZE = 30;
const paging = { id: null, offset: 0 };

// Returns the ids of the similar vertices, or null if the request was rejected.
export async function showSimilar({ id, model, prefix, signal }) {
  const [body, error] = await fetchJsonOrError("similar", { id, model, prefix, k: RESULT_COUNT }, signal);
  $("found").className = error ? "error" : "";
  setText($("found"), error?.message ??
    `${id} was trained ${formatDuration(Math.max(0, body.freshness.as_of - body.query.trained_at))} ago.`);
  showRanking("similar", body?.similar, model);
  return body?.similar.map((other) => other.id) ?? null;
}

export async function showRecommended({ id, model, prefix, signal }) {
  const [body] = await fetchJsonOrError("recommend", { id, prefix, k: RESULT_COUNT }, signal);
  setText($("recommended-note"), body?.unknown.length ? "popular now" : "score");
  showRanking("recommended", body?.recommended, model);
}

export async function showNeighbours({ id, model, hasGraph, signal }) {
  if (paging.id !== id) Object.assign(paging, { id, offset: 0 });
  const { offset } = paging;
  // Request one extra neighbour to detect whether there is a next page.
  const [body] = hasGraph ? await fetchJsonOrError("neighbours", { id, offset, k: PAGE_SIZE + 1 }, signal) : [];
  $("linked-part").hidden = !body;
  if (!body) return;
  const ids = body.neighbours.slice(0, PAGE_SIZE);
  const shortenId = createIdShortener(ids);
  updateList($("linked"), ids.map((other) => createListItem(other, createVertexLink(other, shortenId(other), model))));
  setText($("degree"), `degree ${formatCount(body.degree)}`);
  setText($("page"), ids.length ? `${formatCount(offset + 1)} to ${formatCount(offset + ids.length)}` : "no more");
  // Unlike `disabled`, ariaDisabled lets a button keep the focus.
  $("previous").ariaDisabled = !offset;
  $("next").ariaDisabled = body.neighbours.length <= PAGE_SIZE;
  $("pager").hidden = !offset && body.neighbours.length <= PAGE_SIZE;
}

export function onPageChange(refresh) {
  for (const [button, step] of [[$("previous"), -1], [$("next"), 1]]) {
    button.onclick = () => {
      if (button.ariaDisabled === "true") return;
      paging.offset = Math.max(0, paging.offset + step * PAGE_SIZE);
      refresh();
    };
  }
}

function showRanking(name, ranked, model) {
  $(`${name}-part`).hidden = !ranked;
  if (!ranked) return;
  const shortenId = createIdShortener(ranked.map(({ id }) => id));
  updateList($(name), ranked.map(({ id, score }) =>
    createListItem(id, createVertexLink(id, shortenId(id), model), createElement("small", {}, score.toFixed(3)))));
}
