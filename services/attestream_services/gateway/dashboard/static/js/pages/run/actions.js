// What can be done with a run.

import { Callout } from "../../components/basics.js";
import { EventDialog, Named, ReasonAndName } from "../../components/dialog.js";
import { Icon } from "../../components/icon.js";
import { Download, fileName } from "../../components/value.js";
import { isOfSpans, plural, titleOf } from "../../format.js";
import { randomId } from "../../ids.js";
import { useApi } from "../../query.js";
import { go, href } from "../../router.js";
import { useMayAct } from "../../session.js";
import { html, useMemo, useState } from "../../ui.js";
import { outcomeOf } from "../../words.js";
import { ContinuedBy } from "./cautions.js";
import { readRelatives } from "./relatives.js";

const CURRENT = { after: "latest" };
const readCurrent = (api, run) => api.get(["runs", run.id], CURRENT);

function RunDialog({ run, ...dialog }) {
  return html`<${EventDialog} about=${html`<${Named} title=${titleOf(run)} id=${run.id} />`} ...${dialog} />`;
}

const hasEnded = (run) =>
  run.state === "stopped" && `This run has ended, and its end is already recorded: ${outcomeOf(run).label}.`;

const cancelling = (run) => (fields) => ({
  type: "run.cancel_requested",
  subject: run.chain,
  data: { ...fields, via: "dashboard" },
});

/** A cancel is urgent, and harmless if late, so it does not depend on a projector being up. */
const unlessAway = (recheck) => (api) => recheck(api).catch((error) => (error.retryable ? null : Promise.reject(error)));

function CancelDialog({ run, onClose }) {
  const recheck = unlessAway(async (api) => hasEnded(await readCurrent(api, run)));
  return html`
    <${RunDialog} run=${run} title="Cancel this run?" verb="Request cancellation" danger moot=${hasEnded(run)} recheck=${recheck} eventFrom=${cancelling(run)} onClose=${onClose}>
      <p class="muted">The run, and every run that it spawned, is asked to stop. It shows as cancelling until it has.</p>
      ${run.unattended && html`<${Callout} tone="short">No worker has shown that it has this run, so none may answer. Close the run to end it at once.<//>`}
      <${ReasonAndName} required />
    <//>
  `;
}

function CancelBelowDialog({ run, relatives: { unfinished }, onClose }) {
  const whyNot = (runs) => runs.length === 0 && "No run below it is left to cancel.";
  const recheck = unlessAway(async (api) => whyNot((await readRelatives(api, run, CURRENT)).unfinished));
  return html`
    <${RunDialog} run=${run} title="Cancel the runs below this one?" verb="Request cancellation" danger moot=${whyNot(unfinished)} recheck=${recheck} eventFrom=${cancelling(run)} onClose=${onClose}>
      <p class="muted">It has stopped, and its outcome stays. This asks the ${plural(unfinished.length, "unfinished run")} that it spawned to stop.</p>
      <${ReasonAndName} required />
    <//>
  `;
}

const isClosable = (run) => run.state === "lost" || run.unattended;

/** A lost run is closed as lost. One that never began is closed as cancelled. */
function CloseDialog({ run, onClose }) {
  const isLost = useMemo(() => run.state === "lost", []);
  const [title, verb, reason, when] = isLost
    ? ["Close this run as lost?", "Close as lost", "lost", "after its lease ran out"]
    : ["Close this run?", "Close the run", "user_cancelled", "before a worker took it up"];
  const whyNot = (now) => hasEnded(now) || (!isClosable(now) && "This run has shown a sign of life, so it stays open.");
  const recheck = async (api) => whyNot(await readCurrent(api, run));
  const eventFrom = ({ by, reason: words }) => ({
    type: "run.stopped",
    subject: run.chain,
    data: { reason, summary: `Closed${by ? ` by ${by}` : ""} ${when}: ${words}` },
  });
  return html`
    <${RunDialog} run=${run} title=${title} verb=${verb} danger moot=${whyNot(run)} recheck=${recheck} eventFrom=${eventFrom} onClose=${onClose}>
      <p class="muted">This is final. If a process is at work on it after all, its own stop will be refused.</p>
      <${ReasonAndName} required />
    <//>
  `;
}

function ContinueDialog({ run, relatives: { continuations }, onClose }) {
  const api = useApi();
  const freshId = useMemo(randomId, []);
  const eventFrom = ({ id = freshId, input }) => ({
    type: "run.started",
    subject: `run/${id}`,
    data: { input, parent: { run: run.id, relation: "continues" } },
  });
  const others = continuations.filter(({ id }) => id !== freshId);
  async function recheck() {
    const known = [freshId, ...continuations.map(({ id }) => id)];
    const unseen = (await readRelatives(api, run, CURRENT)).continuations.find(({ id }) => !known.includes(id));
    return unseen && `A continuation is already recorded, as run ${unseen.id}. Look at it before you start another.`;
  }
  async function show({ subject, position }) {
    const path = ["runs", subject.slice("run/".length)];
    await api.get(path, { after: position });
    go(href(path));
  }
  const verb = others.length ? "Start another continuation" : "Start the continuation";
  return html`
    <${RunDialog} run=${run} title="Continue this run" verb=${verb} recheck=${recheck} eventFrom=${eventFrom} onStored=${show} onClose=${onClose}>
      <p class="muted">
        This records a new run that inherits the contract. It executes nothing: an agent takes it up
        with <code>ledger.attach(id)</code>, or it is lost when its lease runs out.
      </p>
      <label>Input<textarea name="input" rows="4" autofocus /></label>
      <label><span>Id of the new run <span class="muted">(optional)</span></span><input name="id" autocomplete="off" /></label>
      ${others.length > 0 && html`<${Callout} tone="short"><${ContinuedBy} runs=${others} /> Another continuation forks its line.<//>`}
    <//>
  `;
}

export function Actions({ run, relatives }) {
  const [Open, setOpen] = useState(null);
  const mayAct = useMayAct();
  const writable = mayAct && !isOfSpans(run);
  const button = (dialog, icon, text) =>
    writable && html`<button onClick=${() => setOpen(() => dialog)}><${Icon} name=${icon} />${text}</button>`;
  const [stopped, { unfinished }] = [run.state === "stopped", relatives];
  return html`
    <div class="cluster">
      ${!stopped && !run.cancel && button(CancelDialog, "stop", "Cancel")}
      ${!run.cancel && unfinished.length > 0 && button(CancelBelowDialog, "stop", `Cancel ${plural(unfinished.length, "run")} below`)}
      ${isClosable(run) && button(CloseDialog, "lost", run.state === "lost" ? "Close as lost" : "Close")}
      ${stopped && button(ContinueDialog, "continues", "Continue")}
      ${isOfSpans(run) && html`<span class="tag" title="It is derived from OpenTelemetry spans"><${Icon} name="lock" />read-only</span>`}
      <${Download} path=${["runs", run.id, "evidence"]} name=${fileName(run.id, ".evidence.json")}>Evidence<//>
      ${mayAct && html`<a class="button" href=${href(["privacy"], { run: run.id })}><${Icon} name="lock" />Hold or erase</a>`}
    </div>
    ${Open && html`<${Open} run=${run} relatives=${relatives} onClose=${() => setOpen(null)} />`}
  `;
}
