// Checks a run's evidence in the browser, and says how little that proves to someone who doubts this server.

import { Callout, Card, Problem } from "../../components/basics.js";
import { Icon } from "../../components/icon.js";
import { Outcome } from "../../components/outcome.js";
import { Value, fileName } from "../../components/value.js";
import { isOfSpans } from "../../format.js";
import { useAction } from "../../hooks.js";
import { verifyEvidence } from "../../proof/verify.js";
import { useApi } from "../../query.js";
import { html, useEffect, useRef } from "../../ui.js";

function Check({ name, passed, found }) {
  return html`
    <li class="tone-${passed ? "good" : "bad"}">
      <span class="mark" role="img" aria-label=${passed ? "Passed" : "Failed"}><${Icon} name=${passed ? "check" : "cross"} /></span>
      <strong>${name}</strong><p class="sentence muted">${found}</p>
    </li>
  `;
}

function Ending({ run, outcome }) {
  if (outcome) return html`The signed stop says <${Outcome} run=${{ ...outcome, flags: run.flags, has_failed_step: run.has_failed_step }} />`;
  return isOfSpans(run)
    ? "The signed entries are the spans of its trace. Its outcome is derived from them, and is not itself signed."
    : "The signed entries hold no stop, so this covers the run only as far as it had got.";
}

function Result({ run, checks, proven, ownKey }) {
  return html`
    ${
      proven
        ? html`
          <${Callout} tone="active" icon="shield" role="status">
            <p><strong>The entries are unedited, by ${ownKey ? "the key that you gave" : "this server’s own key"}.</strong></p>
            <p>That nothing is missing is asserted by the operator alone.</p>
            <p><${Ending} run=${run} outcome=${proven.outcome} /></p>
          <//>
        `
        : html`<${Callout} tone="bad" icon="cross" role="alert"><strong>Not proven.</strong> A check failed, and those after it were not made.<//>`
    }
    <ol class="checks">${checks.map((check) => html`<${Check} ...${check} />`)}</ol>
    ${proven && html`<p class="small muted">Key <code>${proven.signer}</code></p>`}
  `;
}

export function VerifyTab({ run }) {
  const api = useApi();
  const input = useRef();
  const { start, busy, error, data } = useAction(async () => {
    const ownKey = input.current.value.trim();
    const evidence = await api.get(["runs", run.id, "evidence"]);
    const keys = ownKey || (await api.text(["keys"]));
    return { ownKey, ...(await verifyEvidence(evidence, { keys, namespace: api.namespace, run: run.id })) };
  });
  useEffect(() => void start(), []);
  function submit(event) {
    event.preventDefault();
    start();
  }
  return html`
    <div class="split">
      <${Card} title="Checked in this browser">
        ${busy && html`<p class="muted">Checking…</p>`}
        <${Problem} error=${error} />
        ${data && html`<${Result} run=${run} ...${data} />`}
        <form class="own-key" onSubmit=${submit}>
          <label><span>A key that you kept <span class="muted">(optional)</span></span><input ref=${input} class="mono" autocomplete="off" placeholder="attestream/…" /></label>
          <button disabled=${busy}>Verify again</button>
        </form>
      <//>
      <${Card} title="What this does not prove">
        <ul class="points">
          <li>This page${data?.ownKey ? "" : " and the key"} came from the server that is being checked. Whoever controls it could forge a pass.</li>
          <li>No witness or monitor was consulted, so a run whose end was cut off, or a history that was rewritten and signed again, would pass.</li>
          <li>The rest of this page is drawn from projections, which were not compared with these entries.</li>
          <li>Attachments were not checked, nor whether the producer told the truth.</li>
        </ul>
        <p>To rely on it, download the evidence and check it offline, with a key that you got another way:</p>
        <${Value} code value="attestream verify ./${fileName(run.id, ".evidence.json")} --key KEY" />
        <p>With witnesses, <code>attestream evidence</code> writes a file that also shows, under <code>--policy</code>, that nothing is missing.</p>
      <//>
    </div>
  `;
}
