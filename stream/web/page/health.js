// Shows the server's status, and dims the page while its statistics are stale.
import { HttpError } from "./api.js";
import { $, setText } from "./dom.js";
import { formatQuantity, formatDuration } from "./format.js";

// The server counts as caught up if its backlog is at most this many seconds of work.
const CAUGHT_UP_SECONDS = 5;
let lastResponseAt = null;

export function showHealth(figures, problems) {
  lastResponseAt = new Date();
  const [state, detail] = problems.length ? ["Not ready", ""] : describeProgress(figures);
  const statusClass = problems.length ? "bad" : state === "Caught up" ? "good" : "busy";
  renderStatus(state, statusClass, detail, problems);
  document.body.classList.remove("stale");
}

export function showFailure(error) {
  const [state, cause] =
    !(error instanceof HttpError) ? ["Unreachable", "The server does not answer."]
    : error.status === 401 ? ["Token refused", "The server refused the token. Reload the page to enter another."]
    : ["Refused", `The server refused the request: ${error.message}.`];
  const age = lastResponseAt ? ` What is shown below is from ${lastResponseAt.toLocaleString()}.` : "";
  renderStatus(state, "bad", "", [cause + age]);
  document.body.classList.add("stale");
}

function describeProgress({ role, lag, pending_vertices: pending, freshness_seconds: latency, eventRate }) {
  if (role === "standby") return ["Standing by", "Another daemon is the writer."];
  if (lag == null) return ["Connecting", "It does not yet know how many records are waiting."];
  if (!lag && !pending && !eventRate) {
    return ["Caught up", role === "replica" ? "It has read the whole change feed." : "Every record is read and trained."];
  }
  const reading = lag <= CAUGHT_UP_SECONDS * (eventRate ?? 0);
  const training = !pending || (latency != null && latency <= CAUGHT_UP_SECONDS);
  if (reading && training) {
    return ["Caught up", latency == null ? "Records are read as they arrive." : `A new edge is trained in about ${formatDuration(latency)}.`];
  }
  const backlog = [lag && formatQuantity(lag, "record to read", "records to read"),
    pending && formatQuantity(pending, "vertex to train", "vertices to train")];
  return ["Catching up", `It has ${backlog.filter(Boolean).join(" and ")}.`];
}

function renderStatus(state, statusClass, detail, problems) {
  setText($("state"), state);
  $("state").className = statusClass;
  setText($("progress"), detail);
  setText($("problems"), problems.join("\n"));
  $("problems").hidden = !problems.length;
}
