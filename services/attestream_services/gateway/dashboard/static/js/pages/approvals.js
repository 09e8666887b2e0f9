// The calls of every run that wait for a person, longest wait first.

import { Card, Empty, Heading, Loaded, Time } from "../components/basics.js";
import { count, plural, titleOf } from "../format.js";
import { changesOf, orErasures } from "../live.js";
import { useQuery } from "../query.js";
import { href } from "../router.js";
import { html, useMemo, useState } from "../ui.js";
import { Arguments, DecideDialog, Decisions } from "./run/approvals.js";

const FIRST_LISTED = 20;
const MAX_LISTED = 320;

/** A run's question and role do not change, so each is read once. One whose question may have been erased is read again. */
function inboxReader() {
  const runs = new Map();
  return async (api, limit) => {
    const page = await api.get(["approvals"], { limit });
    for (const { run, erased } of page.approvals)
      if (erased || !runs.has(run) || runs.get(run).attachments.input) runs.set(run, await api.get(["runs", run]));
    return { ...page, runs };
  };
}

function Request({ approval, run, onDecide }) {
  const label = (pair) => html`<span class="tag clip">${pair.join("=")}</span>`;
  return html`
    <li class="request">
      <div class="stack tight">
        <h2><code>${approval.tool}</code></h2>
        <a class="clip" data-row href=${href(["runs", run.id])}>${titleOf(run)}</a>
        <p class="cluster small muted">${run.role && html`<bdi>${run.role}</bdi>`}${Object.entries(run.labels).map(label)}</p>
        <p class="small muted">
          Asked <${Time} value=${approval.requested_at} relative />. Expires <${Time} value=${approval.expires_at} />.
        </p>
      </div>
      <${Arguments} approval=${approval} />
      <${Decisions} approval=${approval} onDecide=${(decision) => onDecide({ run, approval, decision })} />
    </li>
  `;
}

export function ApprovalsPage() {
  const [limit, setLimit] = useState(FIRST_LISTED);
  const [deciding, setDeciding] = useState(null);
  const read = useMemo(inboxReader, []);
  const query = useQuery((api) => read(api, limit), [limit], { on: orErasures(changesOf("lineage")), restMs: 500 });

  function draw({ approvals, runs, total, next }) {
    if (total === 0) {
      return html`
        <${Empty} title="No call waits for approval">A run that names tools in <code>approve_tools</code> asks here before it uses them.<//>
      `;
    }
    const row = (approval) =>
      html`<${Request} key="${approval.seq} ${approval.run}" approval=${approval} run=${runs.get(approval.run)} onDecide=${setDeciding} />`;
    const more = limit < MAX_LISTED && html`<button onClick=${() => setLimit(2 * limit)}>Show more</button>`;
    return html`
      <ol class="rows">${approvals.map(row)}</ol>
      ${next && html`<footer><span class="muted">The oldest ${count(approvals.length)} of ${count(total)}</span>${more}</footer>`}
    `;
  }
  return html`
    <${Heading} title="Approvals">
      ${query.data && html`<span class="muted">${plural(query.data.total, "call waits", "calls wait")}</span>`}
    <//>
    <${Card} flush><${Loaded} query=${query}>${draw}<//><//>
    ${deciding && html`<${DecideDialog} ...${deciding} onClose=${() => setDeciding(null)} />`}
  `;
}
