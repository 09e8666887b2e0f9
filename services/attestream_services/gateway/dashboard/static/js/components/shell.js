// What surrounds every page: navigation, the namespace, and whether the page is live.

import { namespaces } from "../api.js";
import { SHORTCUTS, listenForShortcuts } from "../keyboard.js";
import { toggleTheme } from "../preferences.js";
import { useQuery } from "../query.js";
import { go, href } from "../router.js";
import { useIdentity } from "../session.js";
import { signOut } from "../token.js";
import { html, useEffect, useState } from "../ui.js";
import { Callout, Choices, Facts, Select } from "./basics.js";
import { Dialog } from "./dialog.js";
import { Icon } from "./icon.js";

const NAMESPACES_EVERY_MS = 10_000;
const SECTIONS = [
  ["Overview", []],
  ["Runs", ["runs"]],
  ["Approvals", ["approvals"]],
  ["Insights", ["insights"]],
  ["Axes", ["axes"]],
  ["Tracking", ["tracking"]],
  ["Knowledge", ["knowledge"]],
  ["Privacy", ["privacy"]],
];
const CONNECTIONS = { connecting: "Connecting", live: "Live", away: "Offline", refused: "Not live" };

function NamespaceSwitcher({ route }) {
  const { data = [] } = useQuery(namespaces, [], { everyMs: NAMESPACES_EVERY_MS });
  const options = [...new Set([...data, route.namespace])].sort().map((name) => [name, name]);
  const change = (name) => go(href(route.path.slice(0, 1), {}, name));
  return html`<${Select} label="Namespace" value=${route.namespace} options=${options} onChange=${change} />`;
}

function Account() {
  const { auth, id, role } = useIdentity();
  if (!auth) return null;
  return html`
    <span class="tag wide-only" title="Token ${id}">${role}</span>
    <button class="quiet" aria-label="Sign out" title="Sign out" onClick=${() => signOut()}><${Icon} name="leave" /></button>
  `;
}

function Help({ onClose }) {
  const keys = (text) =>
    html`<span class="cluster">${text.split(" ").map((key) => html`<kbd>${key}</kbd>`)}</span>`;
  return html`
    <${Dialog} title="Keyboard shortcuts" onClose=${onClose}>
      <${Facts} facts=${SHORTCUTS.map(([text, does]) => [does, keys(text)])} />
      <footer class="cluster"><button onClick=${onClose}>Close</button></footer>
    <//>
  `;
}

export function Shell({ route, connection, children }) {
  const [helping, setHelping] = useState(false);
  useEffect(() => listenForShortcuts(() => setHelping(true)), []);
  const sections = SECTIONS.map(([name, path]) => ({
    name,
    link: href(path),
    current: path[0] === route.path[0],
  }));
  return html`
    <button class="skip" onClick=${() => document.querySelector("main").focus()}>Skip to the content</button>
    <header class="top">
      <a class="brand" href=${href([])}><img src="dashboard/icon.svg" alt="" />attestream</a>
      <${NamespaceSwitcher} route=${route} />
      <${Choices} label="Sections" look="tabs" choices=${sections} />
      <span class="connection ${connection}" role="status">${CONNECTIONS[connection]}</span>
      <button class="quiet wide-only" aria-label="Keyboard shortcuts" title="Keyboard shortcuts" onClick=${() => setHelping(true)}>
        <${Icon} name="keyboard" />
      </button>
      <button class="quiet" aria-label="Switch theme" title="Switch theme" onClick=${toggleTheme}>
        <${Icon} name="theme" />
      </button>
      <${Account} />
    </header>
    ${
      connection === "away" &&
      html`
      <div class="outage">
        <${Callout} tone="bad" role="alert">
          <strong>The ledger cannot be reached.</strong> This page may be out of date, and will catch up by itself.
        <//>
      </div>
    `
    }
    <main class="stack" tabindex="-1">${children}</main>
    ${helping && html`<${Help} onClose=${() => setHelping(false)} />`}
  `;
}
