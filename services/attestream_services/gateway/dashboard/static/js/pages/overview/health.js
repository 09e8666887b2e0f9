// Whether each service answers and keeps up, and what the notary last signed.

import { readiness } from "../../api.js";
import { Callout, Card, Facts, Loaded, withCommands } from "../../components/basics.js";
import { Badge } from "../../components/outcome.js";
import { Download } from "../../components/value.js";
import { count, plural } from "../../format.js";
import { readCheckpoint } from "../../proof/notes.js";
import { useApi, useQuery } from "../../query.js";
import { html } from "../../ui.js";

const EVERY_MS = 2000;

function Service({ name, status: { ready, problem, reached, target, left_out } }) {
  const lag = Math.max(0, (target ?? 0) - (reached ?? 0));
  const progress = target === undefined ? "" : lag ? `${plural(lag, "commit")} behind` : "no lag";
  return html`
    <li>
      <span>${name}</span>
      <span class="muted small">${progress}</span>
      ${ready ? html`<${Badge} label="Ready" tone="good" icon="check" />` : html`<${Badge} label="Not ready" tone="bad" icon="cross" />`}
      ${problem && html`<p class="trouble sentence">${withCommands(problem)}</p>`}
      ${left_out > 0 && html`<p class="trouble">${plural(left_out, "damaged line")} left out. Run <code>attestream chain verify</code>.</p>`}
    </li>
  `;
}

export function Services() {
  const query = useQuery(readiness, [], { everyMs: EVERY_MS });
  const draw = ({ services }) => html`
    <ul class="services">
      ${Object.entries(services).map(([name, status]) => html`<${Service} key=${name} name=${name} status=${status} />`)}
    </ul>
  `;
  return html`<${Card} title="Services" flush><${Loaded} query=${query}>${draw}<//><//>`;
}

async function readNewest(api) {
  const { note, signingStopped } = await api.checkpoint();
  return { ...readCheckpoint(note), signingStopped };
}

export function Checkpoint() {
  const { namespace } = useApi();
  const query = useQuery(readNewest, [], { everyMs: EVERY_MS });
  const keep = html`<${Download} path=${["checkpoint"]} name="${namespace}.checkpoint">Keep a copy<//>`;
  const draw = ({ size, root, origin, signingStopped }) => html`
    ${signingStopped && html`<${Callout} tone="bad" role="alert">The notary has stopped signing. Its reason is under Services.<//>`}
    <${Facts}
      facts=${[
        ["Entries signed", count(size)],
        ["Root", html`<code class="clip" title=${root}>${root}</code>`],
        ["Origin", html`<code class="clip" title=${origin}>${origin}</code>`],
      ]}
    />
  `;
  return html`<${Card} title="Newest checkpoint" aside=${query.data && keep}><${Loaded} query=${query}>${draw}<//><//>`;
}
