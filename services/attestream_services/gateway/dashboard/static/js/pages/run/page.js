// One run: how it stands, and a tab for each way of looking at it.

import { Choices, Empty, Facts, Loaded, RunLink, Time } from "../../components/basics.js";
import { Flags, Outcome } from "../../components/outcome.js";
import { Elapsed } from "../../components/run-table.js";
import { Copy, Erased } from "../../components/value.js";
import { brief, costOf, isActive, isOfSpans, titleOf, tokensInWords, tokensOf, usageInWords } from "../../format.js";
import { useTitle } from "../../hooks.js";
import { changesOf, changesOfRun } from "../../live.js";
import { useQuery } from "../../query.js";
import { href, paramsOf, redirect } from "../../router.js";
import { html, useLayoutEffect, useMemo } from "../../ui.js";
import { ConversationTab } from "../conversation/tab.js";
import { LineageTab } from "../lineage/tab.js";
import { lastList } from "../runs/page.js";
import { Actions } from "./actions.js";
import { Approvals } from "./approvals.js";
import { Cautions } from "./cautions.js";
import { CompareTab } from "./compare.js";
import { ContractTab } from "./contract.js";
import { Notes } from "./notes.js";
import { ProfileTab } from "./profile.js";
import { EntriesTab, TraceTab } from "./record.js";
import { useRelatives } from "./relatives.js";
import { TimelineTab } from "./timeline.js";
import { Standing, Verdict } from "./verdict.js";
import { VerifyTab } from "./verify.js";

const TABS = [
  { name: "Conversation", key: "conversation", View: ConversationTab },
  { name: "Timeline", key: "timeline", View: TimelineTab, totalOf: (run) => run.step_count },
  { name: "Lineage", key: "lineage", View: LineageTab },
  { name: "Compare", key: "compare", View: CompareTab },
  { name: "Contract", key: "contract", View: ContractTab },
  { name: "Profile", key: "profile", View: ProfileTab },
  { name: "Trace file", key: "trace", View: TraceTab },
  { name: "Entries", key: "entries", View: EntriesTab },
  { name: "Verify", key: "verify", View: VerifyTab },
];

function Summary({ run }) {
  const like = (params, text) => text && html`<a href=${href(["runs"], params)}>${text}</a>`;
  const label = (pair) =>
    html`<a class="tag clip" href=${href(["runs"], { label: pair.join("=") })}>${pair.join("=")}</a>`;
  const labels = Object.entries(run.labels);
  const [own, tree] = [run.usage, run.tree_usage ?? run.usage].map(usageInWords);
  const facts = [
    ["Started", html`<${Time} value=${run.started_at} />`],
    ["Duration", (run.stopped_at || isActive(run)) && html`<${Elapsed} run=${run} />`],
    ["Role", like({ role: run.role }, run.role)],
    ["Model", like({ model: run.model }, run.model)],
    ["Tokens", tokensInWords(run.usage)],
    ["Cost", costOf(run.usage)],
    ["With runs below", tree !== own && tree],
    [
      run.relation === "spawned" ? "Spawned by" : "Continues",
      run.parent && html`<${RunLink} id=${run.parent} />`,
    ],
    ["Rerun of", run.rerun_of && html`<${RunLink} id=${run.rerun_of} />`],
    ["Labels", labels.length > 0 && html`<span class="cluster">${labels.map(label)}</span>`],
  ];
  return html`<${Facts} inline facts=${facts} />`;
}

/** An address that names no view. One with a step in it is the timeline's, and stays so when the step is closed. */
function useOpeningTab(run, tab, params) {
  const converses = useMemo(() => Boolean(run.contract.input ?? run.contract.task) || tokensOf(run.usage) > 0, [run.id]);
  const namesStep = !tab && ["step", "page"].some((name) => params.has(name));
  useLayoutEffect(() => {
    if (namesStep) redirect(href(["runs", run.id, "timeline"], paramsOf(params)));
  }, [namesStep]);
  return converses && !namesStep ? ConversationTab : TimelineTab;
}

function Run({ run, tab, params }) {
  useTitle(brief(titleOf(run), 60));
  const Opening = useOpeningTab(run, tab, params);
  const View = TABS.find(({ key }) => key === tab)?.View ?? Opening;
  const verdict = run.state === "stopped" && html`<${Verdict} run=${run} />`;
  const notes = html`<${Notes} run=${run} />`;
  const relatives = useRelatives(run);
  const choices = TABS.map((each) => ({
    name: each.name,
    link: href(["runs", run.id, each.key]),
    current: each.View === View,
    total: each.totalOf?.(run),
  }));
  return html`
    <header class="run-heading">
      <p class="line muted"><a href=${lastList()}>Runs</a>/<code class="clip">${run.id}</code><${Copy} text=${run.id} label="Copy the id" /></p>
      <div class="heading">
        <div class="cluster"><h1 title=${titleOf(run)}>${titleOf(run)}</h1><${Outcome} run=${run} /></div>
        <${Actions} run=${run} relatives=${relatives} />
      </div>
    </header>
    <${Summary} run=${run} />
    ${run.state !== "stopped" && html`<${Standing} run=${run} />`}
    <${Cautions} run=${run} relatives=${relatives} />
    <${Flags} flags=${run.flags} />
    ${!isOfSpans(run) && html`<${Approvals} run=${run} />`}
    ${View !== ContractTab && run.attachments.input?.erased && html`<${Erased} what="Its input was erased" erased=${run.attachments.input.erased} />`}
    <${Choices} label="Views of this run" look="tabs" choices=${choices} />
    ${View === TimelineTab && verdict}
    <${View} run=${run} params=${params} beside=${[verdict, notes]} />
    ${View === TimelineTab && notes}
  `;
}

/** What the runs below it use changes how a run stands if it has a budget, also after its stop. */
const followsOthers = ({ contract: { budget } }) => (budget?.max_tokens ?? budget?.max_cost_usd ?? null) !== null;

export function RunPage({ id, tab, params }) {
  const on = (notice) =>
    (query.data && changesOfRun(query.data)(notice)) ||
    ((!query.data || followsOthers(query.data)) && changesOf("lineage")(notice));
  const query = useQuery((api) => api.get(["runs", id]), [id], { on });
  if (!query.data && query.error?.code === "not_found") {
    return html`<${Empty} title="There is no such run">This namespace has no run <code>${id}</code>. If one starts, it will appear here.<//>`;
  }
  return html`<${Loaded} query=${query}>${(run) => html`<${Run} run=${run} tab=${tab} params=${params} />`}<//>`;
}
