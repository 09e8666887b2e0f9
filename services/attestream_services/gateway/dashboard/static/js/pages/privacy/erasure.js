// Erasure: name what must go, see what would, and then erase just that.

import { Callout, Card, Problem, Select } from "../../components/basics.js";
import { Dialog, ReasonAndName } from "../../components/dialog.js";
import { useAction } from "../../hooks.js";
import { useApi, useQuery } from "../../query.js";
import { go, href } from "../../router.js";
import { html, useRef, useState } from "../../ui.js";
import { changesOfHolds } from "./holds.js";
import { Caveats, Chains, amountOf, hasWork, leavesContent } from "./plan.js";

const KINDS = {
  label: ["Every run with a label", "customer=c-1042"],
  run: ["A run and all below it", "The run’s id"],
  chain: ["A chain", "tracking/inbox"],
};

const kindOf = (params) => Object.keys(KINDS).find((kind) => params.get(kind));

function scopeOf(params) {
  const kind = kindOf(params);
  const named = kind === "label" ? { labels: [params.get(kind)] } : { [kind]: params.get(kind) };
  return { ...named, alone: params.has("alone"), whole_traces: params.has("whole_traces") };
}

function ScopeForm({ params, onAsked }) {
  const [kind, setKind] = useState(kindOf(params) ?? "label");
  function submit(event) {
    event.preventDefault();
    const { named, ...options } = Object.fromEntries(new FormData(event.target));
    go(href(["privacy"], { [kind]: named.trim(), ...options }));
    onAsked();
  }
  const option = (name, words) =>
    html`<label class="option"><input type="checkbox" name=${name} defaultChecked=${params.has(name)} />${words}</label>`;
  return html`
    <form class="stack tight" onSubmit=${submit}>
      <div class="scope">
        <${Select} label="Erase" value=${kind} options=${Object.entries(KINDS).map(([key, [name]]) => [key, name])} onChange=${setKind} />
        <input name="named" aria-label="What to erase" placeholder=${KINDS[kind][1]} defaultValue=${params.get(kindOf(params)) ?? ""} required autocomplete="off" />
        <button>Preview</button>
      </div>
      ${kind === "run" && option("alone", "Only this run, and not its children and continuations")}
      ${kind !== "chain" && option("whole_traces", "Also OpenTelemetry traces that hold others’ content")}
    </form>
  `;
}

function Subject({ scope: { run, labels, chain, alone } }) {
  if (labels) return html`every run with <code>${labels.join(" and ")}</code>`;
  return run ? html`run <code>${run}</code>${!alone && " and all below it"}` : html`chain <code>${chain}</code>`;
}

function EraseDialog({ scope, preview: { plan, fingerprint }, onErased, onClose }) {
  const [api, form] = [useApi(), useRef()];
  const { start, busy, error } = useAction(async () => {
    const { reason, by } = Object.fromEntries(new FormData(form.current));
    const wanted = { ...scope, fingerprint, reason: reason.trim(), by: by.trim() || null };
    onErased({ wanted, ...(await api.post(["erasures"], wanted)) });
  });
  function submit(event) {
    event.preventDefault();
    if (!busy) start();
  }
  return html`
    <${Dialog} title="Erase this content?" onClose=${onClose}>
      <form ref=${form} class="stack" onSubmit=${submit}>
        <div class="about"><p>Of <${Subject} scope=${scope} />: <strong>${amountOf(plan)}</strong>.</p></div>
        <p class="muted">This cannot be undone. The reason is kept for ever, so leave personal data out of it.</p>
        <${ReasonAndName} required />
        <${Problem} error=${error} />
        <footer class="cluster">
          <button type="button" onClick=${onClose}>Back</button>
          <button class="danger" disabled=${busy}>Erase for good</button>
        </footer>
      </form>
    <//>
  `;
}

/** "Erased" is said only once the services have confirmed that the content is gone. */
function Erased({ erased: { wanted, plan, removed } }) {
  const api = useApi();
  const { start, busy, error, data } = useAction(() => api.post(["erasures"], wanted));
  const what = plan.recorded ? amountOf(plan) : "the content";
  if (!removed && !data?.removed) {
    return html`
      <${Callout} tone="short" icon="hourglass" role="status">
        The erasure of ${what} is recorded, but its removal is not confirmed. The services finish it by themselves.
      <//>
      <${Caveats} plan=${plan} />
      <${Problem} error=${error} />
      <p><button disabled=${busy} onClick=${start}>Check again</button></p>
    `;
  }
  const partly = leavesContent(plan);
  return html`
    <${Callout} tone=${partly ? "short" : "good"} icon=${partly ? "warning" : "check"} role="status">
      Erased ${what}${partly ? ", but some stays." : "."}
    <//>
    <${Caveats} plan=${plan} />
    <p class="muted">
      That covers what the ledger held. Events that still wait in a producer’s spool are stored when they
      arrive; <code>attestream erase</code> also reaches the spool of the home where it is run.
    </p>
  `;
}

function Preview({ scope }) {
  const query = useQuery((api) => api.post(["erasures", "preview"], scope), [], { on: changesOfHolds });
  const [confirming, setConfirming] = useState(null);
  const [erased, setErased] = useState(null);
  if (erased) return html`<${Erased} erased=${erased} />`;
  if (confirming || (query.data && !query.error)) {
    const { plan } = confirming ?? query.data;
    const nothing = leavesContent(plan) ? "Nothing more can be erased this way." : "There is no content left to erase.";
    return html`
      <p role="status">${hasWork(plan) ? html`Of <${Subject} scope=${scope} />, this would erase <strong>${amountOf(plan)}</strong>.` : nothing}</p>
      <${Caveats} plan=${plan} />
      ${hasWork(plan) && html`<p><button class="danger" onClick=${() => setConfirming(query.data)}>Erase…</button></p><${Chains} plan=${plan} />`}
      ${confirming && html`<${EraseDialog} scope=${scope} preview=${confirming} onErased=${setErased} onClose=${() => setConfirming(null)} />`}
    `;
  }
  return query.error ? html`<${Problem} error=${query.error} />` : html`<p class="loading">Looking…</p>`;
}

export function Erasure({ params }) {
  const [asked, setAsked] = useState(0);
  return html`
    <${Card} title="Erase content">
      <p class="muted">Prompts, outputs and other content go for good. Ids, labels, numbers, outcomes and proofs stay.</p>
      <${ScopeForm} key=${params.toString()} params=${params} onAsked=${() => setAsked(asked + 1)} />
      ${kindOf(params) && html`<${Preview} key="${asked} ${params}" scope=${scopeOf(params)} />`}
    <//>
  `;
}
