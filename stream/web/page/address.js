// The selection is stored in the URL, so that Back, reload and shared links restore it.
// It is in the fragment, which the browser does not send to the server.

// Returns the selected vertex `id`, `model` and `prefix`, each "" if unset.
export function getSelectionState() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  return Object.fromEntries(["id", "model", "prefix"].map((key) => [key, parameters.get(key) ?? ""]));
}

// Returns the URL fragment of the current selection with `changes` applied.
export function buildFragment(changes) {
  const entries = Object.entries({ ...getSelectionState(), ...changes });
  return `#${new URLSearchParams(entries.filter(([, value]) => value))}`;
}

export function navigateTo(changes) {
  location.hash = buildFragment(changes);
}
