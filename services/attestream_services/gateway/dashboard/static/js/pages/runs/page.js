// Every run, a page at a time. The filters are the URL's parameters, under the API's own names.

import { Card, Empty, Heading, Loaded } from "../../components/basics.js";
import { Icon } from "../../components/icon.js";
import { RunTable } from "../../components/run-table.js";
import { count, plural } from "../../format.js";
import { changesOf } from "../../live.js";
import { recallPersonal, rememberPersonal } from "../../preferences.js";
import { useQuery } from "../../query.js";
import { href, hrefWith, paramsOf } from "../../router.js";
import { html, useLayoutEffect, useState } from "../../ui.js";
import { FILTERS, Filters } from "./filters.js";

const PAGE_RUNS = 50;

/** A link to the list as it was last seen in this namespace. */
export const lastList = () => recallPersonal(href(["runs"])) ?? href(["runs"]);

/** Gives a function that moves the focus to the first row, as soon as the rows are those that were asked for. */
function useToResults({ loading }) {
  const [wanted, setWanted] = useState(false);
  useLayoutEffect(() => {
    if (!wanted || loading) return;
    setWanted(false);
    if (document.activeElement.value?.trim() === wanted.text) document.querySelector("main [data-row]")?.focus();
  }, [wanted, loading]);
  return () => setWanted({ text: document.activeElement.value.trim() });
}

function Results({ page: { runs, total, next, newer, previous }, params }) {
  if (runs.length === 0) {
    return params.size
      ? html`<${Empty} title="No run matches"><a href=${href(["runs"])}>Clear the filters</a><//>`
      : html`<${Empty} title="No runs yet"><a href=${href([])}>Send a first event</a><//>`;
  }
  const toTop = () => scrollTo(0, 0);
  return html`
    <${RunTable} runs=${runs} />
    <footer>
      <span class="muted">${count(newer + 1)} to ${count(newer + runs.length)} of ${plural(total, "run")}</span>
      <span class="cluster">
        ${previous && html`<a class="button" href=${hrefWith({ cursor: null })} onClick=${toTop}>Newest</a>`}
        ${params.has("cursor") && html`<a class="button" href=${hrefWith({ cursor: previous })} onClick=${toTop}>Newer</a>`}
        ${next && html`<a class="button" href=${hrefWith({ cursor: next })} onClick=${toTop}>Older</a>`}
      </span>
    </footer>
  `;
}

export function RunsPage({ params: given }) {
  const isKnown = (name) => name === "cursor" || FILTERS.includes(name);
  const params = new URLSearchParams([...given].filter(([name]) => isKnown(name)));
  const ignored = [...new Set(given.keys())].filter((name) => !isKnown(name));
  const [paused, setPaused] = useState(false);
  const read = (api) => api.get(["runs"], { limit: PAGE_RUNS, with_place: true, ...paramsOf(params) });
  const query = useQuery(read, [params.toString()], { on: changesOf("lineage"), restMs: 500, paused });
  const toResults = useToResults(query);
  useLayoutEffect(() => rememberPersonal(href(["runs"]), href(["runs"], paramsOf(params))), [params.toString()]);
  return html`
    <${Heading} title="Runs">
      ${query.data && html`<span class="muted">${plural(query.data.total, "run")}</span>`}
      <button onClick=${() => setPaused(!paused)}>
        <${Icon} name=${paused ? "play" : "pause"} />${paused ? "Resume updates" : "Pause updates"}
      </button>
    <//>
    <${Filters} params=${params} toResults=${toResults} />
    ${ignored.length > 0 && html`<p class="muted small">Not a filter, and ignored: <code>${ignored.join(", ")}</code></p>`}
    <div aria-busy=${query.loading}>
      <${Card} flush><${Loaded} query=${query}>${(page) => html`<${Results} page=${page} params=${params} />`}<//><//>
    </div>
  `;
}
