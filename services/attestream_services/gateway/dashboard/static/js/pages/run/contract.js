// What a run was given and allowed, and where each part came from.

import { Card, Empty, RunLink } from "../../components/basics.js";
import { Outcome } from "../../components/outcome.js";
import { Content, fieldsOf } from "../../components/value.js";
import { asText } from "../../json.js";
import { useQuery } from "../../query.js";
import { html } from "../../ui.js";

const ONE_LINE_CHARS = 120;
const OF_THE_STOP = ["summary", "result"];

function Term({ run, name, value, attachment }) {
  const origin = run.inherited.includes(name)
    ? "inherited"
    : run.overridden.includes(name)
      ? "overridden"
      : null;
  const text = asText(value ?? null);
  const fits = !attachment && text.length <= ONE_LINE_CHARS;
  return html`
    <tr>
      <th scope="row"><code>${name}</code></th>
      <td>
        ${
          fits
            ? html`<span class=${typeof value === "string" ? "prose" : "mono"}>${text}</span>`
            : html`<${Content} value=${value} attachment=${attachment} />`
        }
      </td>
      <td class="origin">${origin && html`<span class="tag ${origin}">${origin}</span>`}</td>
    </tr>
  `;
}

/** What a continuation is told has no word of the record or of flags, so the verdict is read from the run. */
function OutcomeOf({ id }) {
  const { data } = useQuery((api) => api.get(["runs", id]), [id]);
  return data && html`<${Outcome} run=${data} />`;
}

function Carried({ carried }) {
  const item = (earlier) => html`
    <li key=${earlier.run}>
      <div class="cluster"><${RunLink} id=${earlier.run} /><${OutcomeOf} id=${earlier.run} /></div>
      ${earlier.summary && html`<p class="prose">${earlier.summary}</p>`}
    </li>
  `;
  return html`<${Card} title="What it was told of the runs before it" flush><ol class="rows">${carried.map(item)}</ol><//>`;
}

export function ContractTab({ run }) {
  const terms = fieldsOf(run.contract, run.attachments).filter(
    ({ name, attachment }) => !(attachment && OF_THE_STOP.includes(name)),
  );
  const from =
    run.inherited.length + run.overridden.length > 0 &&
    html`<span class="muted">Inherits from <${RunLink} id=${run.parent} /></span>`;
  return html`
    <${Card} title="Contract" aside=${from} flush>
      ${
        terms.length
          ? html`<table class="terms"><tbody>${terms.map((term) => html`<${Term} key=${term.name} run=${run} ...${term} />`)}</tbody></table>`
          : html`<${Empty} title="The run started with an empty contract" />`
      }
    <//>
    ${run.carried.length > 0 && html`<${Carried} carried=${run.carried} />`}
  `;
}
