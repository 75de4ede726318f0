// Choose the page from the address, and keep it fresh.

import { Problem, read, token } from "./api.js";
import { h, patch } from "./dom.js";
import { FederationPage } from "./federation.js";
import { sentence } from "./format.js";
import { OverviewPage } from "./overview.js";
import { code, empty, hint } from "./parts.js";

const REFRESH_MS = 2000;

const main = document.querySelector("main");
const trouble = document.querySelector("#trouble");
const signOut = document.querySelector("#sign-out");

let page, data, timer, known;
let latestRequest = 0;

function show(...nodes) {
  signOut.hidden = !token.get();
  const focused = document.activeElement;
  const card = focused.closest("section");
  patch(main, nodes.flat(Infinity));
  if (!focused.isConnected) (card?.isConnected ? card : main).focus({ preventScroll: true });
}

function warn(text) {
  trouble.hidden = !text;
  if (trouble.textContent !== text) trouble.textContent = text;
}

function showSignIn(mistake) {
  const submit = (event) => {
    event.preventDefault();
    token.set(event.target.elements.token.value.trim());
    refresh();
  };
  data = null;
  warn("");
  show(
    h(
      "form",
      { class: "card sign-in", onsubmit: submit },
      h("h1", {}, "Sign in"),
      h("label", {}, "Admin or read-only token", h("input", { name: "token", type: "password", required: true })),
      h("p", { class: "mistake", role: "alert" }, mistake && `${sentence(mistake)}.`),
      h("button", { class: "primary" }, "Sign in"),
      hint(
        "The first is in ", code("FEDFIT_ADMIN_TOKEN"), ", or in ", code("~/.config/fedfit/admin-token"),
        " on a Linux coordinator. ", code("fedfit token create read"), " makes one that only looks.",
      ),
    ),
  );
  main.querySelector("input").select();
}

async function load() {
  if (known !== token.get()) {
    const asked = token.get();
    document.body.dataset.role = (await read("whoami")).role;
    known = asked;
  }
  const current = page;
  const loaded = await current.load();
  return [loaded, current.render(loaded)];
}

async function refresh() {
  clearTimeout(timer);
  const request = ++latestRequest;
  if (!token.get()) return showSignIn();
  const [result, problem] = await load().then((value) => [value], (error) => [null, error]);
  if (request !== latestRequest) return;
  if (problem?.status === 401) {
    token.forget();
    return showSignIn(problem.message);
  }
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
  if (problem) return showProblem(problem);
  data = result[0];
  warn("");
  show(result[1]);
}

function showProblem(problem) {
  if (problem.status === 404 || problem.status === 422) {
    // If the name comes back, it is another federation.
    openPage();
    warn("");
    return show(empty(`${sentence(problem.message)}. `, h("a", { href: "#/" }, "All federations")));
  }
  const cause = problem instanceof Problem ? sentence(problem.message) : "The coordinator's answer could not be shown";
  warn(`${cause}. Trying again${data ? "; this is the last that it showed" : ""}.`);
  if (!data) show();
  if (!(problem instanceof Problem)) throw problem;
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

const address = () => location.hash.replace(/^#\/?/, "").split("?");

function openPage() {
  const name = decoded(address()[0]);
  document.title = name ? `${name} · fedfit` : "fedfit";
  page = name ? new FederationPage(name, refresh) : new OverviewPage(refresh);
  data = null;
}

function navigate() {
  const [path, query] = address();
  const given = new URLSearchParams(query).get("token");
  if (given) {
    token.set(given);
    history.replaceState(null, "", `#/${path}`);
  }
  openPage();
  show(empty("Loading…"));
  main.focus();
  refresh();
}

signOut.onclick = () => {
  token.forget();
  refresh();
};
addEventListener("hashchange", navigate);
addEventListener("resize", () => data && show(page.render(data)));
document.addEventListener("visibilitychange", () => document.hidden || !token.get() || refresh());
navigate();
