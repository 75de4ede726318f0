// The REST API. Addresses are relative, so the page also works below a proxy's path.

const TOKEN = "fedfit-token";
const PATIENCE_MS = 60_000;

let clockOffset = 0;

export class Problem extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

// It lasts as long as the tab, and no other tab or site can make the browser send it.
export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (value) => sessionStorage.setItem(TOKEN, value),
  forget: () => sessionStorage.removeItem(TOKEN),
};

// By the coordinator's clock, as this machine's may differ.
export const now = () => Date.now() / 1000 + clockOffset;

export const federationPath = (name) => `federations/${encodeURIComponent(name)}`;

export async function send(method, path, query = {}, body = undefined) {
  if (!/^[!-~]+$/.test(token.get())) throw new Problem(401, "a token has no spaces or accents");
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  // For the answer's head only: a model may take far longer to arrive.
  const patience = new AbortController();
  const timer = setTimeout(() => patience.abort(), PATIENCE_MS);
  const headers = { Authorization: `Bearer ${token.get()}`, ...(body && { "Content-Type": "application/json" }) };
  const options = { method, headers, body: JSON.stringify(body), signal: patience.signal };
  const response = await fetch(`v1/${path}?${new URLSearchParams(given)}`, options)
    .catch(() => Promise.reject(new Problem(0, "the coordinator does not answer")))
    .finally(() => clearTimeout(timer));
  if (!response.ok) {
    const problem = await response.json().catch(() => ({}));
    throw new Problem(response.status, problem.detail ?? `HTTP ${response.status}`);
  }
  // The header is in whole seconds and up to one behind, so a small difference says nothing.
  const offset = (Date.parse(response.headers.get("Date")) - Date.now()) / 1000;
  clockOffset = Math.abs(offset) > 3 ? offset : 0;
  return response;
}

export const read = async (path, query) => (await send("GET", path, query)).json();
