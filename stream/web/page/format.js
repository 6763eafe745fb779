// Formats numbers and ids for display.
const MAX_FULL_ID_LENGTH = 20; // ids of up to this many characters are never shortened
const MIN_ELIDED_LENGTH = 8;

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
export const formatCount = (n) => (n < 100_000 ? Math.round(n).toLocaleString("en") : compact.format(n));
export const formatQuantity = (n, singular, plural) => (n == null ? "" : `${formatCount(n)} ${n === 1 ? singular : plural}`);
export const formatDuration = (s) =>
  s < 1 ? `${Math.round(s * 1000)} ms`
  : s < 120 ? `${s.toFixed(1)} s`
  : s < 7200 ? `${Math.round(s / 60)} min`
  : `${formatCount(s / 3600)} h`;

// Returns a function that shortens `ids` by eliding the common prefix of the long ones.
// Only the common prefix is elided, so shortened ids remain distinct.
export function createIdShortener(ids) {
  const long = [...new Set(ids)].filter((id) => id.length > MAX_FULL_ID_LENGTH).map((id) => [...id]);
  if (long.length < 2) return (id) => id;
  const [first] = long;
  let length = 0;
  while (long.every((id) => length < id.length - 1 && id[length] === first[length])) length++;
  // Keep up to four leading characters of the first word that differs.
  const shared = first.slice(0, length).join("").replace(/[\p{L}\p{N}]{0,4}$/u, "");
  return (id) => (id.length > MAX_FULL_ID_LENGTH && shared.length >= MIN_ELIDED_LENGTH ? `…${id.slice(shared.length)}` : id);
}
