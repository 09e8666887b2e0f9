// What can be done with a run.

import { EventDialog, ReasonAndName } from "../../components/dialog.js";
import { Icon } from "../../components/icon.js";
import { Download, fileName } from "../../components/value.js";
import { isOfSpans } from "../../format.js";
import { randomId } from "../../ids.js";
import { useApi } from "../../query.js";
import { go, href } from "../../router.js";
import { useMayAct } from "../../session.js";
import { html, useMemo, useState } from "../../ui.js";

function CancelDialog({ run, onClose }) {
  const eventFrom = (fields) => ({
    type: "run.cancel_requested",
    subject: run.chain,
    data: { ...fields, via: "dashboard" },
  });
  return html`
    <${EventDialog} title="Cancel this run?" verb="Request cancellation" danger eventFrom=${eventFrom} onClose=${onClose}>
      <p class="muted">The run, and every run that it spawned, is asked to stop. It shows as cancelling until it has.</p>
      <${ReasonAndName} required />
    <//>
  `;
}

/** A run that shows a sign of life while this is open is no longer offered for closing. */
function CloseDialog({ run, onClose }) {
  if (run.state !== "lost") return null;
  const eventFrom = ({ by, reason }) => ({
    type: "run.stopped",
    subject: run.chain,
    data: { reason: "lost", summary: `Closed${by ? ` by ${by}` : ""} after its lease ran out: ${reason}` },
  });
  return html`
    <${EventDialog} title="Close this run as lost?" verb="Close as lost" danger eventFrom=${eventFrom} onClose=${onClose}>
      <p class="muted">This is final. If its process is alive after all, its own stop will be refused.</p>
      <${ReasonAndName} required />
    <//>
  `;
}

function ContinueDialog({ run, onClose }) {
  const api = useApi();
  const freshId = useMemo(randomId, []);
  const eventFrom = ({ id = freshId, input }) => ({
    type: "run.started",
    subject: `run/${id}`,
    data: { input, parent: { run: run.id, relation: "continues" } },
  });
  async function show({ subject, position }) {
    const path = ["runs", subject.slice("run/".length)];
    await api.get(path, { after: position });
    go(href(path));
  }
  return html`
    <${EventDialog} title="Continue this run" verb="Start the continuation" eventFrom=${eventFrom} onStored=${show} onClose=${onClose}>
      <p class="muted">
        This records a new run that inherits the contract. It executes nothing: an agent takes it up
        with <code>ledger.attach(id)</code>, or it is lost when its lease runs out.
      </p>
      <label>Input<textarea name="input" rows="4" /></label>
      <label><span>Id of the new run <span class="muted">(optional)</span></span><input name="id" autocomplete="off" /></label>
    <//>
  `;
}

export function Actions({ run }) {
  const [Open, setOpen] = useState(null);
  const writable = useMayAct() && !isOfSpans(run);
  const button = (dialog, icon, text) =>
    html`<button onClick=${() => setOpen(() => dialog)}><${Icon} name=${icon} />${text}</button>`;
  return html`
    <div class="cluster">
      ${writable && run.state !== "stopped" && !run.cancel && button(CancelDialog, "stop", "Cancel")}
      ${writable && run.state === "lost" && button(CloseDialog, "lost", "Close as lost")}
      ${writable && run.state === "stopped" && button(ContinueDialog, "continues", "Continue")}
      ${isOfSpans(run) && html`<span class="tag" title="It is derived from OpenTelemetry spans"><${Icon} name="lock" />read-only</span>`}
      <${Download} path=${["runs", run.id, "evidence"]} name=${fileName(run.id, ".evidence.json")}>Evidence<//>
    </div>
    ${Open && html`<${Open} run=${run} onClose=${() => setOpen(null)} />`}
  `;
}
