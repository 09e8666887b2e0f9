// The runs that share a label `conversation`, read as one.

import { Card, Empty, Facts, Heading, Loaded, RunLink } from "../../components/basics.js";
import { Outcome } from "../../components/outcome.js";
import { costOf, count, tokensInWords } from "../../format.js";
import { changesOf, orErasures } from "../../live.js";
import { useQuery } from "../../query.js";
import { href } from "../../router.js";
import { html } from "../../ui.js";
import { RunList } from "./tab.js";
import { Transcript } from "./transcript.js";

const LISTED_RUNS = 200;

const ending = (run) => html`<li class="ending"><${Outcome} run=${run} /><${RunLink} id=${run.id} /></li>`;

export function ConversationPage({ id }) {
  const [label, on] = [`conversation=${id}`, orErasures(changesOf("lineage"))];
  const read = (api) =>
    Promise.all([api.get(["runs"], { label, limit: LISTED_RUNS }), api.get(["stats"], { label })]);
  const query = useQuery(read, [id], { on, restMs: 500 });

  function draw([{ runs, total, next }, { total: tally }]) {
    if (total === 0)
      return html`<${Empty} title="There is no such conversation">No run has the label <code>${label}</code>.<//>`;
    const facts = [
      ["Runs", html`<a href=${href(["runs"], { label })}>${count(total)}</a>`],
      ["Tokens", tokensInWords(tally.usage)],
      ["Cost", costOf(tally.usage)],
    ];
    const empty = html`<${Empty} title="No messages are on record" />`;
    return html`
      <${Facts} inline facts=${facts} />
      <div class="split conversation">
        <${Card} title="Messages" flush>
          <${Transcript} path=${["conversations", id]} runs=${runs} on=${on} after=${ending} empty=${empty} />
        <//>
        <${Card} title=${next ? `Its newest ${LISTED_RUNS} runs` : "Its runs"} flush><${RunList} runs=${runs.toReversed()} /><//>
      </div>
    `;
  }
  return html`<${Heading} title="Conversation ${id}" /><${Loaded} query=${query}>${draw}<//>`;
}
