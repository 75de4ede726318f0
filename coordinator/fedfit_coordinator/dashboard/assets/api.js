// The REST API. Addresses are relative, so the page also works below a proxy's path.

const TOKEN = "fedfit-token";
const PATIENCE_MS = 20_000;
// The coordinator refuses a change that reaches it later than this, and only then does the page give up.
const CHANGE_SECONDS = 8;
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

export const coordinator = { url: "", role: "" };
export const ownUrl = new URL(".", location).href.replace(/\/$/, "");

// By the coordinator's clock, as this machine's may differ.
export const now = () => Date.now() / 1000 + clockOffset;

export const federationPath = (name) => `federations/${encodeURIComponent(name)}`;

export async function send(method, path, query = {}, body = undefined, patienceMs = PATIENCE_MS) {
  if (!/^[!-~]+$/.test(token.get())) throw new Problem(401, "a token has no spaces or accents");
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  const isChange = method !== "GET";
  // For the answer's head only: a model may take far longer to arrive.
  const patience = new AbortController();
  const timer = setTimeout(() => patience.abort(), patienceMs);
  const headers = {
    Authorization: `Bearer ${token.get()}`,
    ...(body && { "Content-Type": "application/json" }),
    ...(isChange && { "Not-After": (now() + CHANGE_SECONDS).toFixed(1) }),
  };
  const options = { method, headers, body: JSON.stringify(body), signal: patience.signal, cache: "no-store" };
  const silence = `the coordinator does not answer${isChange ? ", and will not do this later" : ""}`;
  const response = await fetch(`v1/${path}?${new URLSearchParams(given)}`, options)
    .catch(() => Promise.reject(new Problem(0, silence)))
    .finally(() => clearTimeout(timer));
  if (!response.ok) {
    const problem = await response.json().catch(() => ({}));
    throw new Problem(response.status, problem.detail ?? `the coordinator does not answer (HTTP ${response.status})`);
  }
  return response;
}

export const read = async (path, query) => (await send("GET", path, query)).json();

export async function identify() {
  const { role, url, time } = await read("whoami", { called_as: ownUrl });
  // Behind by the answer's journey, so a deadline errs on the early side.
  clockOffset = time - Date.now() / 1000;
  Object.assign(coordinator, { role, url });
}
