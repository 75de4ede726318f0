// The REST API. Addresses are relative, so the page also works below a proxy's path.

const TOKEN = "fedfit-token";
const PATIENCE_MS = 20_000;
// The coordinator refuses a change that reaches it later than this, and only then does the page give up.
const CHANGE_SECONDS = 8;
const SLOW_WORK_SECONDS = 120;
const ASKING_MS = 1000;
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
  const isChange = method !== "GET" && !body?.dry_run;
  const [id, notAfter] = [crypto.getRandomValues(new Uint32Array(3)).join("-"), now() + CHANGE_SECONDS];
  // For the answer's head only: a model may take far longer to arrive.
  const patience = new AbortController();
  const timer = setTimeout(() => patience.abort(), patienceMs);
  const headers = {
    Authorization: `Bearer ${token.get()}`,
    ...(body && { "Content-Type": "application/json" }),
    ...(isChange && { "Not-After": notAfter.toFixed(1), "X-Request-ID": id }),
  };
  const options = { method, headers, body: JSON.stringify(body), signal: patience.signal, cache: "no-store" };
  const response = await fetch(`v1/${path}?${new URLSearchParams(given)}`, options)
    .catch(() => null)
    .finally(() => clearTimeout(timer));
  if (response?.ok) return response;
  const { detail } = (await response?.json().catch(() => null)) ?? {};
  if (detail) throw new Problem(response.status, detail);
  if (isChange) return outcomeOf(id, notAfter + (patienceMs > PATIENCE_MS ? SLOW_WORK_SECONDS : 0));
  throw new Problem(response?.status ?? 0, `the coordinator does not answer${response ? ` (HTTP ${response.status})` : ""}`);
}

// The answer to a change was lost. The audit log has its id if it was made.
async function outcomeOf(id, notAfter) {
  for (;;) {
    const isSettled = now() > notAfter + CHANGE_SECONDS / 2;
    const log = await read("audit").catch(() => null);
    if (log?.items.some((entry) => entry.request_id === id)) {
      return { json: () => Promise.reject(new Problem(0, "that was done, but its answer was lost, with the token: make another")) };
    }
    if (isSettled) throw new Problem(0, log ? "no answer came, and the audit log shows that it was not done" : "the coordinator does not answer, so that may or may not have been done");
    await new Promise((resolve) => setTimeout(resolve, ASKING_MS));
  }
}

export const read = async (path, query) => (await send("GET", path, query)).json();

export async function identify() {
  const { role, url, time } = await read("whoami", { called_as: ownUrl });
  // Behind by the answer's journey, so a deadline errs on the early side.
  clockOffset = time - Date.now() / 1000;
  Object.assign(coordinator, { role, url });
}
