// What a run's outcome leaves unsaid: that it is a rerun, the steps that went wrong, and who has taken over.

import { MAX_PAGE_ITEMS } from "../../api.js";
import { Callout, RunLink } from "../../components/basics.js";
import { Outcome } from "../../components/outcome.js";
import { count, plural } from "../../format.js";
import { changesOfRun } from "../../live.js";
import { useQuery } from "../../query.js";
import { href } from "../../router.js";
import { html, useState } from "../../ui.js";
import { flagMeaning, outcomeOf, standingOf } from "../../words.js";

const LISTED = 5;
const FATES = { failed: "failed.", attempted: "never ended.", planned: "never ran.", skipped: "was skipped." };

export function ContinuedBy({ runs }) {
  const item = (run) => html`<span key=${run.id} class="cluster"><${RunLink} id=${run.id} /><${Outcome} run=${run} /></span>`;
  const more = runs.length > LISTED && `and ${count(runs.length - LISTED)} more`;
  return html`<p class="cluster"><strong>Continued by</strong>${" "}${runs.slice(0, LISTED).map(item)}${more}</p>`;
}

function Faults({ run }) {
  const [limit, setLimit] = useState(LISTED);
  const read = (api) => api.get(["runs", run.id, "faults"], { limit });
  const { data } = useQuery(read, [run.id, limit], { on: changesOfRun(run), restMs: 1000 });
  const { steps = [], total = 0 } = data ?? {};
  const qualified = run.stop_reason === "completed" && standingOf(run) !== "completed";
  if (!total && !qualified) return null;
  const item = ({ number, name, why }) => html`
    <li key=${number}>
      <a href=${href(["runs", run.id, "timeline"], { step: number })}>Step ${count(number)}, <bdi>${name}</bdi></a>
      ${Object.hasOwn(FATES, why) ? ` ${FATES[why]}` : html`${": "}${flagMeaning(why)}`}
    </li>
  `;
  const more = () => setLimit(Math.min(10 * limit, MAX_PAGE_ITEMS));
  return html`
    <${Callout} tone="short">
      <p><strong>${qualified ? outcomeOf(run).meaning : `${plural(total, "step")} went wrong.`}</strong></p>
      ${total > 0 && html`<ul class="bounded" aria-label="Steps that went wrong">${steps.map(item)}</ul>`}
      ${steps.length < total && html`<p class="cluster">${count(steps.length)} of ${count(total)}${limit < MAX_PAGE_ITEMS && html`<button onClick=${more}>Show more steps</button>`}</p>`}
    <//>
  `;
}

function Rerun({ run }) {
  return html`
    <${Callout} tone="neutral" icon="rerun">
      ${
        run.went_live
          ? html`<strong>A rerun that went live.</strong> Its replayed steps were answered from the record, and its other calls were real.`
          : html`<strong>A rerun that has made no real call.</strong> Its calls were answered from the record, and it counts in no statistics.`
      }
      ${" "}<a href=${href(["runs", run.id, "compare"], { with: run.rerun_of })}>Compare it with the original</a>
    <//>
  `;
}

export function Cautions({ run, relatives: { continuations } }) {
  return html`
    ${run.rerun_of && html`<${Rerun} run=${run} />`}
    ${continuations.length > 0 && html`<${Callout} tone="active" icon="continues"><${ContinuedBy} runs=${continuations} /><//>`}
    <${Faults} run=${run} />
  `;
}
