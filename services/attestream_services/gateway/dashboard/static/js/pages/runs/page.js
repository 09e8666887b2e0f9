// Every run, a page at a time. The filters are the URL's parameters, under the API's own names.

import { Card, Empty, Heading, Loaded } from "../../components/basics.js";
import { Icon } from "../../components/icon.js";
import { RunTable } from "../../components/run-table.js";
import { count, plural } from "../../format.js";
import { changesOf } from "../../live.js";
import { useQuery } from "../../query.js";
import { href, hrefWith, paramsOf } from "../../router.js";
import { html, useState } from "../../ui.js";
import { Filters } from "./filters.js";

const PAGE_RUNS = 50;

function Results({ page: { runs, total, next }, params }) {
  if (runs.length === 0) {
    return params.size
      ? html`<${Empty} title="No run matches"><a href=${href(["runs"])}>Clear the filters</a><//>`
      : html`<${Empty} title="No runs yet"><a href=${href([])}>Send a first event</a><//>`;
  }
  const toTop = () => scrollTo(0, 0);
  return html`
    <${RunTable} runs=${runs} />
    <footer>
      <span class="muted">${count(runs.length)} of ${plural(total, "run")}</span>
      <span class="cluster">
        ${params.has("cursor") && html`<a class="button" href=${hrefWith({ cursor: null })} onClick=${toTop}>Newest</a>`}
        ${next && html`<a class="button" href=${hrefWith({ cursor: next })} onClick=${toTop}>Older</a>`}
      </span>
    </footer>
  `;
}

export function RunsPage({ params }) {
  const [paused, setPaused] = useState(false);
  const read = (api) => api.get(["runs"], { limit: PAGE_RUNS, ...paramsOf(params) });
  const query = useQuery(read, [params.toString()], { on: changesOf("lineage"), restMs: 500, paused });
  return html`
    <${Heading} title="Runs">
      ${query.data && html`<span class="muted">${plural(query.data.total, "run")}</span>`}
      <button onClick=${() => setPaused(!paused)}>
        <${Icon} name=${paused ? "play" : "pause"} />${paused ? "Resume updates" : "Pause updates"}
      </button>
    <//>
    <${Filters} params=${params} />
    <div aria-busy=${query.loading}>
      <${Card} flush><${Loaded} query=${query}>${(page) => html`<${Results} page=${page} params=${params} />`}<//><//>
    </div>
  `;
}
