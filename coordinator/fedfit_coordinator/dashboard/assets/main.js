// Choose the page from the address, and keep it fresh.

import { closeDialogs } from "./actions.js";
import { Problem, coordinator, identify, token } from "./api.js";
import { h, patch } from "./dom.js";
import { FederationPage } from "./federation.js";
import { sentence } from "./format.js";
import { OverviewPage } from "./overview.js";
import { code, empty, hint } from "./parts.js";
import { followPointer, inPlace } from "./steady.js";

const REFRESH_MS = 2000;
const SLOW_MS = 2500;

const main = document.querySelector("main");
const trouble = document.querySelector("#trouble");
const signOut = document.querySelector("#sign-out");

const readOnly = document.querySelector("#read-only");
let page, data, timer, slowTimer;
let latestRequest = 0;

function show(...nodes) {
  signOut.hidden = !token.get();
  const focused = document.activeElement;
  const card = focused.closest("section");
  readOnly.hidden = !token.get() || coordinator.role !== "read";
  inPlace(main, () => patch(main, nodes.flat(Infinity)));
  if (!focused.isConnected) (card?.isConnected ? card : main).focus({ preventScroll: true });
}

function warn(text) {
  trouble.hidden = !text;
  if (trouble.textContent !== text) trouble.textContent = text;
}

const warnOf = (cause) => warn(`${cause}. Trying again${data ? "; this is the last that it showed" : ""}.`);

function answered() {
  clearTimeout(slowTimer);
  slowTimer = null;
}

function showSignIn(mistake) {
  const submit = (event) => {
    event.preventDefault();
    token.set(event.target.elements.token.value.trim());
    refresh();
  };
  data = null;
  coordinator.role = "";
  answered();
  closeDialogs();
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
  await identify();
  document.body.dataset.role = coordinator.role;
  const current = page;
  const loaded = await current.load();
  return [loaded, current.render(loaded)];
}

async function refresh() {
  clearTimeout(timer);
  const request = ++latestRequest;
  if (!token.get()) return showSignIn();
  slowTimer ??= setTimeout(() => warnOf("The coordinator does not answer"), SLOW_MS);
  const [result, problem] = await load().then((value) => [value], (error) => [null, error]);
  if (request !== latestRequest) return;
  answered();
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
  warnOf(cause);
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
  closeDialogs();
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
const redraw = () => data && show(page.render(data));
addEventListener("resize", redraw);
followPointer(redraw);
document.addEventListener("visibilitychange", () => document.hidden || !token.get() || refresh());
navigate();
