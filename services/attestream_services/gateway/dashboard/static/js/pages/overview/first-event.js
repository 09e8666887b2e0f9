// What a namespace without runs shows.

import { Card } from "../../components/basics.js";
import { Value } from "../../components/value.js";
import { useApi } from "../../query.js";
import { useIdentity } from "../../session.js";
import { html } from "../../ui.js";

const curl = (
  api,
  auth,
) => `curl ${api.url(["events"])} ${auth ? '-H "Authorization: Bearer $ATTESTREAM_TOKEN" ' : ""}--data \\
  '{"type": "run.started", "subject": "run/hello", "data": {"input": "Say hello"}}'`;

const gateway = new URL(".", location.href).href.slice(0, -1);

const python = (api) => `from attestream import Ledger

ledger = Ledger(url="${gateway}", namespace="${api.namespace}")
with ledger.run("Say hello") as run:
    run.step("greeted", output="Hello")
    run.finish("Said hello.")`;

export function FirstEvent() {
  const [api, { auth }] = [useApi(), useIdentity()];
  return html`
    <${Card} title="Send a first event">
      <p>The namespace <code>${api.namespace}</code> has no runs yet. This page changes as soon as one starts.</p>
      <div class="field"><h3>From a terminal</h3><${Value} code value=${curl(api, auth)} /></div>
      <div class="field"><h3>From Python</h3><${Value} code value=${python(api)} /></div>
      ${auth && html`<p class="muted">Both take a producer’s token from <code>ATTESTREAM_TOKEN</code>.</p>`}
      <p class="muted">To look around first, <code>attestream up --demo</code> starts a ledger with agents at work.</p>
    <//>
  `;
}
