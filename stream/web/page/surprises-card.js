// Lists the new edges with the lowest link scores.
import { fetchJsonOrError } from "./api.js";
import { $, updateList, createElement, createListItem, createVertexLink } from "./dom.js";
import { createIdShortener } from "./format.js";

export async function showSurprises({ model, hasGraph, signal }) {
  const [body] = hasGraph ? await fetchJsonOrError("surprises", { k: 4 }, signal) : [];
  const surprises = body?.surprises ?? [];
  const shortenId = createIdShortener(surprises.flatMap(({ src, dst }) => [src, dst]));
  $("surprises-card").hidden = !surprises.length;
  updateList($("surprises"), surprises.map(({ src, dst, src_degree, dst_degree }) =>
    createListItem(JSON.stringify([src, dst]), createVertexLink(src, shortenId(src), model), "→", createVertexLink(dst, shortenId(dst), model),
      createElement("small", {}, `degrees ${src_degree} and ${dst_degree}`))));
}
