// The HTTP API client.

// The server responded with an error status.
export class HttpError extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

// No response was received: the server is down, or the request timed out or was aborted.
export class NetworkError extends Error {}

// `parameters` are pairs or an object, as for URLSearchParams.
export async function fetchJson(path, parameters, signal, timeout = 30_000) {
  // Unlike the page's URL, `base` never contains credentials, which fetch rejects.
  const base = location.origin + location.pathname;
  const rejectAsNetworkError = (error) => Promise.reject(new NetworkError(error.message));
  const response = await fetch(new URL(`v1/${path}?${new URLSearchParams(parameters)}`, base), {
    // With this header, a rejected token returns 401 without opening a password dialog.
    headers: { "X-Requested-With": "fetch" },
    signal: AbortSignal.any([AbortSignal.timeout(timeout), ...(signal ? [signal] : [])]),
  }).catch(rejectAsNetworkError);
  const body = await response.json().catch(rejectAsNetworkError); // a proxy's error page is not JSON
  if (!response.ok) throw new HttpError(response.status, body.detail);
  return body;
}

// Like `fetchJson`, but returns [body, null] or [null, HttpError].
export const fetchJsonOrError = (...args) =>
  fetchJson(...args).then((body) => [body, null], (error) => (error instanceof HttpError ? [null, error] : Promise.reject(error)));

// Calls `step` sequentially at an interval while the page is visible, until `signal` aborts.
// A NetworkError ends only the current call, and the next call retries.
export async function pollWhileVisible(intervalMs, step, signal) {
  while (!signal?.aborted) {
    if (!document.hidden) await step().catch((error) => error instanceof NetworkError || reportError(error));
    await new Promise((resolve) => setTimeout(resolve, intervalMs));
  }
}
