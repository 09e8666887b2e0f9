// Wires a route to its page, and the namespace's notices to the page's queries.

import { Api, namespaces } from "./api.js";
import { Empty, Problem } from "./components/basics.js";
import { Shell } from "./components/shell.js";
import { subscribe } from "./live.js";
import { ApprovalsPage } from "./pages/approvals.js";
import { AxesPage } from "./pages/axes/page.js";
import { ConversationPage } from "./pages/conversation/page.js";
import { InsightsPage } from "./pages/insights.js";
import { KnowledgePage } from "./pages/knowledge/page.js";
import { OverviewPage } from "./pages/overview/page.js";
import { PrivacyPage } from "./pages/privacy/page.js";
import { RunPage } from "./pages/run/page.js";
import { RunsPage } from "./pages/runs/page.js";
import { TrackingPage } from "./pages/tracking.js";
import { applyTheme } from "./preferences.js";
import { Ledger } from "./query.js";
import { href, namesNamespace, preferNamespace, useRoute } from "./router.js";
import { Session, ownNamespace, useIdentity } from "./session.js";
import { signOut } from "./token.js";
import { html, render, useEffect, useErrorBoundary, useLayoutEffect, useMemo, useState } from "./ui.js";

function pageFor({ path: [section, id, part], params }) {
  switch (section) {
    case undefined:
      return html`<${OverviewPage} params=${params} />`;
    case "runs":
      return id
        ? html`<${RunPage} id=${id} tab=${part} params=${params} />`
        : html`<${RunsPage} params=${params} />`;
    case "conversations":
      return id ? html`<${ConversationPage} id=${id} />` : html`<${RunsPage} params=${params} />`;
    case "approvals":
      return html`<${ApprovalsPage} />`;
    case "insights":
      return html`<${InsightsPage} params=${params} />`;
    case "privacy":
      return html`<${PrivacyPage} params=${params} />`;
    case "axes":
      return html`<${AxesPage} id=${id} axis=${part} params=${params} />`;
    case "tracking":
      return html`<${TrackingPage} id=${id} params=${params} />`;
    case "knowledge":
      return html`<${KnowledgePage} id=${id} params=${params} />`;
    default:
      return html`<${Empty} title="There is no such page"><a href=${href([])}>Go to the overview</a><//>`;
  }
}

const CHOSEN_IN_PLACE = ["axes", "tracking", "knowledge"];
const MAX_TRIED_NAMESPACES = 10;
const CHOOSING_MS = 4000;

/** A page starts afresh when this changes. One with a menu of chains stays, so that the menu keeps the focus. */
const pageKey = ({ namespace, path }) =>
  JSON.stringify([namespace, ...path.slice(0, CHOSEN_IN_PLACE.includes(path[0]) ? 1 : 2)]);

let visits = 0;

/** A page that cannot be drawn says so, and leaves the navigation standing. */
function Page({ route }) {
  const [error, retry] = useErrorBoundary(console.error);
  useLayoutEffect(() => void (error && retry()), [route]);
  useLayoutEffect(() => {
    scrollTo(0, 0);
    // The link that led here went with its page, and the keyboard's place with it.
    if (visits++ && document.activeElement === document.body)
      document.querySelector("main").focus({ preventScroll: true });
  }, []);
  return error ? html`<${Problem} error=${error} />` : pageFor(route);
}

function Namespace({ route }) {
  const ledger = useMemo(() => ({ api: new Api(route.namespace), listeners: new Set() }), [route.namespace]);
  const [connection, onState] = useState("connecting");
  useEffect(() => {
    const onChange = (notice) => ledger.listeners.forEach((listener) => listener(notice));
    onState("connecting");
    return subscribe(ledger.api, { onChange, onState });
  }, [ledger]);
  return html`
    <${Ledger.Provider} value=${ledger}>
      <${Shell} route=${route} connection=${connection}>
        <${Page} key=${pageKey(route)} route=${route} />
      <//>
    <//>
  `;
}

function OutOfReach({ route, own }) {
  return html`
    <main>
      <${Empty} title="Your token does not reach the namespace “${route.namespace}”">
        <span class="cluster">
          <a class="button" href=${href([], {}, own)}>Go to ${own}</a><button onClick=${() => signOut()}>Use another token</button>
        </span>
      <//>
    </main>
  `;
}

/** `default`, unless it has no runs and another namespace has. */
async function namespaceInUse() {
  const names = (await namespaces()).toSorted((a, b) => (b === "default") - (a === "default"));
  for (const name of names.slice(0, MAX_TRIED_NAMESPACES))
    if ((await new Api(name).get(["runs"], { limit: 1 })).total > 0) return name;
  return "default";
}

function Routed({ own, usual }) {
  preferNamespace(usual);
  const route = useRoute();
  if (own && own !== route.namespace) return html`<${OutOfReach} route=${route} own=${own} />`;
  return html`<${Namespace} route=${route} />`;
}

function App() {
  const own = ownNamespace(useIdentity());
  const [usual, setUsual] = useState(own ?? (namesNamespace() ? "default" : null));
  useEffect(() => {
    if (usual) return;
    // A projector that does not answer must not keep the overview, which names it, from being drawn.
    const tooLong = new Promise((_, reject) => setTimeout(reject, CHOOSING_MS));
    Promise.race([namespaceInUse(), tooLong]).then(setUsual, () => setUsual("default"));
  }, []);
  return usual ? html`<${Routed} own=${own} usual=${usual} />` : html`<div class="empty loading">Loading…</div>`;
}

applyTheme();
render(html`<${Session}><${App} /><//>`, document.getElementById("app"));
