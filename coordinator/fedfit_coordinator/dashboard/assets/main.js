// Choose the page from the address, and keep it fresh.

import { Problem, token } from "./api.js";
import { h, patch } from "./dom.js";
import { FederationPage } from "./federation.js";
import { sentence } from "./format.js";
import { OverviewPage } from "./overview.js";
import { code, empty, hint } from "./parts.js";

const REFRESH_MS = 2000;

const main = document.querySelector("main");
const trouble = document.querySelector("#trouble");
const signOut = document.querySelector("#sign-out");

let page, data, timer;
let latestRequest = 0;

function show(...nodes) {
  signOut.hidden = !token.get();
  patch(main, nodes.flat(Infinity));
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

async function refresh() {
  clearTimeout(timer);
  const request = ++latestRequest;
  if (!token.get()) return showSignIn();
  const [loaded, problem] = await page.load().then((value) => [value], (error) => [null, error]);
  if (request !== latestRequest) return;
  if (problem?.status === 401) {
    token.forget();
    return showSignIn(problem.message);
  }
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
  if (!problem) {
    warn("");
    show(page.render((data = loaded)));
  } else if (!(problem instanceof Problem)) {
    warn("The coordinator's answer could not be read. Trying again.");
    throw problem;
  } else if (problem.status === 404 || problem.status === 422) {
    data = null;
    warn("");
    show(empty(`${sentence(problem.message)}. `, h("a", { href: "#/" }, "All federations")));
  } else {
    warn(`${sentence(problem.message)}. Trying again${data ? "; this is the last that it showed" : ""}.`);
  }
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

function navigate() {
  const [path, query] = location.hash.replace(/^#\/?/, "").split("?");
  const given = new URLSearchParams(query).get("token");
  if (given) {
    token.set(given);
    history.replaceState(null, "", `#/${path}`);
  }
  document.title = path ? `${decoded(path)} · fedfit` : "fedfit";
  page = path ? new FederationPage(decoded(path), refresh) : new OverviewPage(refresh);
  data = null;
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
